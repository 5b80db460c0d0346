// Building and updating the page. Strings only ever become text nodes and attribute values.

export const $ = (id) => document.getElementById(id);

const isShown = (value) => value !== undefined && value !== null && value !== false && value !== "";

/** `name` is a tag and its classes, as in "p.note". Absent attributes and children are left out. */
export function element(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (isShown(value)) node.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) {
    if (isShown(child)) node.append(child);
  }
  return node;
}

/** A button that calls the named action of page.js with `data`. It has no listener, so `patch` can reuse it. */
export function button(label, action, data = {}, attributes = {}) {
  return element("button", { "data-do": action, "data-with": JSON.stringify(data), ...attributes }, label);
}

/** Give `parent` these children, changing as little as possible, so that the selection and the focus stay. */
export function patch(parent, children) {
  const wanted = children.filter(isShown).map((child) => (typeof child === "string" ? new Text(child) : child));
  wanted.forEach((child, index) => patchChild(parent, index, child));
  trim(parent, wanted.length);
}

export function patchChild(parent, index, wanted) {
  const node = parent.childNodes[index];
  if (!node) parent.append(wanted);
  else if (node.nodeName !== wanted.nodeName) node.replaceWith(wanted);
  else if (node instanceof Text) patchText(node, wanted.data);
  else if (!node.isEqualNode(wanted)) {
    patchAttributes(node, wanted);
    patch(node, [...wanted.childNodes]);
  }
}

export function trim(parent, length) {
  while (parent.childNodes.length > length) parent.lastChild.remove();
}

function patchText(node, text) {
  if (node.data === text) return;
  let same = 0;
  while (same < node.length && node.data[same] === text[same]) same++;
  node.replaceData(same, node.length - same, text.slice(same));
}

function patchAttributes(node, wanted) {
  for (const name of node.getAttributeNames()) {
    const isTheReaders = name === "open";
    if (!wanted.hasAttribute(name) && !isTheReaders) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
}
