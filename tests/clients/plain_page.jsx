import { usePerdureChat } from "perdure-react";
import { StrictMode } from "react";
import { createRoot } from "react-dom/client";

import { View } from "./view.jsx";

const id = new URLSearchParams(location.search).get("id");

function Page() {
  const chat = usePerdureChat({ api: "/api/guarded/chat", id, headers: async () => ({ authorization: "Bearer token" }) });
  return <View {...chat} />;
}

createRoot(document.getElementById("root")).render(
  <StrictMode>
    <Page />
  </StrictMode>,
);
