// DOM helpers and text formatting. Names come from users' files, so they enter the page only as text nodes.
const getElement = (id) => document.getElementById(id);
const formatPercent = (fraction) => `${(100 * fraction).toFixed(fraction < 0.1 ? 1 : 0)}%`;
const formatConfidence = (confidence) => `${Math.floor(100 * confidence + 1e-6)}%`;
const formatNumber = (count) => count.toLocaleString("en");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function createButton(className, onclick, ...children) {
  return Object.assign(createElement("button", className, ...children), { onclick });
}

function createCheckbox(checked, disabled, onchange) {
  return Object.assign(createElement("input", ""), { type: "checkbox", checked, disabled, onchange });
}

function setTitle(node, title = node.textContent) {
  return Object.assign(node, { title });
}

function setEnabled(node, isEnabled) {
  return Object.assign(node, { disabled: !isEnabled });
}

function setKindColor(node, kind) {
  node.style.setProperty("--kind-color", `var(--kind${kinds.indexOf(kind) + 1})`);
  return node;
}

/** Show a non-blocking message until the next decision. An open editor is modal, so the message moves into it. */
function showToast(text, ...buttons) {
  const toast = getElement("toast");
  (getElement("editor").open ? getElement("editor") : document.body).append(toast);
  const dismissButton = Object.assign(createButton("dismiss", hideToast, "×"), { ariaLabel: "Dismiss" });
  toast.replaceChildren(createElement("span", "", text), ...buttons, dismissButton);
  toast.hidden = false;
}

function hideToast() {
  getElement("toast").hidden = true;
  getElement("toast").replaceChildren();
}
