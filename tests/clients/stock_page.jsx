// The test writes `recipe.tsx` from the sample in docs/clients.md.

import { createRoot } from "react-dom/client";

import { stop, useRecipe } from "./recipe.tsx";
import { View } from "./view.jsx";

const Page = () => <View {...useRecipe()} stop={stop} />;

createRoot(document.getElementById("root")).render(<Page />);
