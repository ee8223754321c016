// A minimal virtual DOM. A view is a function from data to virtual nodes. A redraw patches only what differs, so
// focus, scrolling and zoom survive updates. Strings become text nodes or attributes, and are never parsed as HTML.

class VirtualNode {
  constructor(tag, props, children) {
    this.tag = tag;
    this.props = props;
    this.children = children;
  }
}

/**
 * Create a virtual node, as in hyperscript: `h("a.button", { href }, "Open")`.
 * @param {string} selector A tag name, then any class names, separated by dots.
 * @param {...*} children Optional props, then virtual nodes, text or arrays of them; null and false render nothing.
 *   Props named `.x` or `onx` are DOM properties, a changed `key` recreates the element, and the rest are attributes.
 */
export function h(selector, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const props = children[0]?.constructor === Object ? children.shift() : {};
  const className = [...classNames, props.class].join(" ").trim();
  return new VirtualNode(tag, { ...props, class: className || null }, children);
}

const propsByElement = new WeakMap();
const isAbsent = (value) => value == null || value === false;

function patchChildren(parent, nestedChildren) {
  const children = nestedChildren.flat(Number.POSITIVE_INFINITY);
  children.forEach((child, index) => {
    const oldNode = parent.childNodes[index];
    const node = child instanceof VirtualNode ? patchElement(oldNode, child) : patchText(oldNode, child);
    if (!oldNode) parent.append(node);
    else if (node !== oldNode) oldNode.replaceWith(node);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function patchText(oldNode, value) {
  const text = isAbsent(value) ? "" : String(value);
  return oldNode instanceof Text && oldNode.data === text ? oldNode : new Text(text);
}

function patchElement(oldNode, { tag, props, children }) {
  const isReusable =
    oldNode?.localName === tag && propsByElement.has(oldNode) && propsByElement.get(oldNode).key === props.key;
  const element = isReusable ? oldNode : document.createElement(tag);
  const oldProps = propsByElement.get(element) ?? {};
  for (const name of Object.keys({ ...oldProps, ...props })) {
    const value = props[name];
    if (/^(\.|on)/.test(name)) {
      const property = name.replace(".", "");
      if (element[property] !== value) element[property] = value;
    } else if (value !== oldProps[name] && name !== "key") {
      if (isAbsent(value)) element.removeAttribute(name);
      else element.setAttribute(name, value === true ? "" : value);
    }
  }
  propsByElement.set(element, props);
  const isCustomElement = tag.includes("-"); // it manages its own children
  if (!isCustomElement) patchChildren(element, children);
  return element;
}

let renderRoot = null;

/**
 * Render the root view into `#app`, now and on every `redrawPage`.
 * @param {function} renderView Returns the page's virtual nodes.
 */
export function mountView(renderView) {
  renderRoot = renderView;
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawPage);
  redrawPage();
}

/** Render the mounted view again, synchronously. */
export function redrawPage() {
  if (!renderRoot) return;
  patchChildren(document.getElementById("app"), [renderRoot()]);
  // Browsers apply `autofocus` only once for each document.
  if (document.activeElement === document.body) document.querySelector("[autofocus]")?.focus();
}
