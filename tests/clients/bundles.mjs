// Builds code against a chosen version of the AI SDK, as an app's bundler would.

import { build } from "esbuild";

const VERSIONS = {
  latest: {},
  "6.0": { ai: "ai-6.0", "@ai-sdk/react": "ai-react-6.0" },
  "7.0": { ai: "ai-7.0", "@ai-sdk/react": "ai-react-7.0" },
};
const EXPORTS = `
  export * from "ai";
  export { Chat, useChat } from "@ai-sdk/react";
  export * from "perdure-react";
`;
const REQUIRE = 'import { createRequire } from "node:module"; const require = createRequire(import.meta.url);';

export function bundle(version, options) {
  const alias = { ...VERSIONS[version], "perdure-react": "./perdure-react/index.ts" };
  return build({ bundle: true, format: "esm", jsx: "automatic", logLevel: "error", alias, ...options });
}

const loaded = {};

/** The SDK's exports and our package's, for Node. */
export function sdk(version) {
  const outfile = `./sdk-${version}.mjs`;
  const stdin = { contents: EXPORTS, resolveDir: "." };
  const options = { stdin, outfile, platform: "node", external: ["react"], banner: { js: REQUIRE } };
  return (loaded[version] ??= bundle(version, options).then(() => import(outfile)));
}
