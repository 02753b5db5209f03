// The ways in which nodes are made and filled. None of them parses HTML, so no text can become markup.

export const $ = (selector, root = document) => root.querySelector(selector);

/** Strings among `children` become text nodes. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function fromTemplate(id) {
  return document.importNode($(`#${id}`).content.firstElementChild, true);
}

/** Text that has only grown is appended to, so that a selection in it survives. */
export function setText(node, text) {
  const shown = node.firstChild;
  if (shown instanceof Text && text.startsWith(shown.data)) shown.appendData(text.slice(shown.length));
  else node.textContent = text;
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Makes a sentence of one of the server's error messages, which have no capital or full stop. */
export function sentence(clause) {
  return clause.replace(/^[a-z]/, (first) => first.toUpperCase()).replace(/(?<![.!?])$/, ".");
}
