// Writes the pages of test_browser.py into `pages/`.

import { writeFileSync } from "node:fs";

import { bundle } from "./bundles.mjs";

const PAGES = {
  "ai-6.0": ["6.0", "plain_page.jsx"],
  "ai-7.0": ["7.0", "plain_page.jsx"],
  "ai-latest": ["latest", "plain_page.jsx"],
  "assistant-ui": ["latest", "assistant_page.jsx"],
  stock: ["latest", "stock_page.jsx"],
};

for (const [name, [version, entry]] of Object.entries(PAGES)) {
  await bundle(version, { entryPoints: [entry], outfile: `pages/${name}.js` });
  writeFileSync(`pages/${name}.html`, `<!doctype html><div id="root"></div><script type="module" src="${name}.js"></script>`);
}
