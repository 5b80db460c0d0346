// The Markdown that models commonly write, as DOM nodes. HTML stays text, an image is only linked to, and a link must
// be http or https. Every search is bounded, since a reply is parsed again each time that it grows.

import { button, element } from "./dom.js";

/** Stands in the text where the server was killed. It is a noncharacter, which Unicode keeps for such private use. */
export const SEAM = "\ufdd0";

const MAX_DEPTH = 8;
const FENCE = /^ {0,3}(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-\/:-@\[-`\{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^\[\]]{1,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})\)/,
    /(?<address>https?:\/\/[^\s<>\ufdd0]{0,2000}[\w\/=#-])/,
    /\*\*(?<strong>[^\s].{0,500}?)(?<!\s)\*\*(?!\*)/,
    /~~(?<del>[^\s].{0,500}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,500}?)(?<![\s*_])\k<mark>(?![\w*])/,
  ].map((pattern) => pattern.source).join("|"),
  "gs",
);

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

// Each reader takes its block off the front of `lines`.

function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (!lines[0].trim()) lines.shift();
    else nodes.push((readerOf(lines, depth) ?? paragraph)(lines, depth));
  }
  return nodes;
}

function readerOf([line, next = ""], depth) {
  if (depth > MAX_DEPTH) return undefined;
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (line.length < 200 && RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && DIVIDER.test(next)) return table;
  return undefined;
}

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines[0])) taken.push(lines.shift());
  return taken;
}

function paragraph(lines, depth) {
  const taken = [lines.shift(), ...takeWhile(lines, (line) => line.trim() && !readerOf(lines, depth))];
  return element("p", {}, inline(taken.join("\n")));
}

function code(lines) {
  const first = lines.shift();
  const [opening, fence] = first.match(FENCE);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const body = takeWhile(lines, (line) => !closes(line));
  lines.shift();
  const language = element("span", {}, plain(first.slice(opening.length)));
  const caption = element("figcaption", {}, language, button("Copy", "copyCode"));
  return element("figure", {}, caption, element("pre", {}, element("code", {}, plain(body.join("\n")))));
}

function heading(lines) {
  const [, marks, text] = lines.shift().match(HEADING);
  return element(`h${Math.min(marks.length + 1, 6)}`, {}, inline(text));
}

function rule(lines) {
  lines.shift();
  return element("hr", {});
}

function quote(lines, depth) {
  const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(quoted, depth + 1));
}

function list(lines, depth) {
  const start = lines[0].match(ITEM)[1];
  const isSibling = (line) => ITEM.test(line) && Boolean(line.match(ITEM)[1]) === Boolean(start);
  const items = [];
  while (lines.length && isSibling(lines[0])) {
    const [marker] = lines[0].match(ITEM);
    const first = lines.shift().slice(marker.length);
    const inner = marker.search(/\S/) + 2;
    const rest = takeWhile(lines, (line) => !line.trim() || line.search(/\S/) >= inner);
    const unindented = rest.map((line) => line.slice(Math.min(marker.length, line.search(/\S|$/))));
    items.push(element("li", {}, blocks([first, ...unindented], depth + 1)));
  }
  return element(start ? "ol" : "ul", { start }, items);
}

function table(lines) {
  const [head] = lines.splice(0, 2);
  const body = takeWhile(lines, (line) => line.includes("|"));
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", {}, cells(line).map((cell) => element(tag, {}, inline(cell.trim()))));
  return element("div.table", {}, element("table", {}, row(head, "th"), body.map((line) => row(line, "td"))));
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return plain(text);
  const nodes = [];
  let from = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(plain(text.slice(from, match.index)), span(match, depth + 1));
    from = match.index + match[0].length;
  }
  return [nodes, plain(text.slice(from))];
}

function span({ 0: source, groups }, depth) {
  if (groups.escaped) return groups.escaped;
  if (groups.code) return element("code", {}, plain(groups.code));
  if (groups.address) return link(groups.address, groups.address);
  if (groups.target) {
    const isWeb = /^https?:\/\//i.test(groups.target);
    return isWeb ? link(groups.target.replaceAll(SEAM, ""), inline(groups.label, depth)) : plain(source);
  }
  const tag = ["strong", "del", "em"].find((name) => groups[name]);
  return element(tag, {}, inline(groups[tag], depth));
}

const link = (href, label) => element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);

const plain = (text) => text.split(SEAM).map((piece, index) => [index > 0 && element("span.seam", {}), piece]);
