// The little Markdown that makes answers readable: fenced code, headings, inline code and bold.
// Links and images stay text, so that an answer can't make the browser fetch anything.

import { element } from "./dom.js";

const FENCE = /^\s*(`{3,})[^`]*$/;
const HEADING = /^#{1,6} +(?=\S)/;
const SPAN = /(`[^`\n]+`|(?<![\w*])\*\*[^*\s][^*\n]*\*\*)/;

/** Blocks that have not changed are left alone, so that a selection in them survives. */
export function showMarkdown(container, text) {
  const blocks = [...parse(text)];
  blocks.forEach((block, index) => {
    const shown = container.children[index];
    if (!shown) container.append(block);
    else if (!shown.isEqualNode(block)) shown.replaceWith(block);
  });
  while (container.children.length > blocks.length) container.lastChild.remove();
}

function* parse(text) {
  const lines = text.split("\n");
  let at = 0;
  const takeUntil = (ends) => {
    const from = at;
    while (at < lines.length && !ends(lines[at])) at++;
    return lines.slice(from, at).join("\n");
  };
  while (at < lines.length) {
    const paragraph = takeUntil((line) => !line.trim() || FENCE.test(line) || HEADING.test(line));
    if (paragraph) yield element("p", "", ...spans(paragraph));
    const line = lines[at++] ?? "";
    const fence = line.match(FENCE)?.[1];
    if (fence) {
      yield element("pre", "", takeUntil((line) => line.trim().startsWith(fence)));
      at++;
    } else if (HEADING.test(line)) {
      yield element("h3", "", ...spans(line.replace(HEADING, "")));
    }
  }
}

function spans(text) {
  return text.split(SPAN).map((part, index) => {
    if (index % 2 === 0) return part;
    if (part.startsWith("`")) return element("code", "", part.slice(1, -1));
    return element("strong", "", ...spans(part.slice(2, -2)));
  });
}
