// The prompt view: the ids that the server makes of a request, one chip each.

import { $, counted, element, sentence } from "./dom.js";

const SETTLE_MS = 120;
const MAX_SHOWN = 10_000; // more would make typing stutter

export class PromptView {
  #tokenize;
  #timer;
  #asked = 0;

  constructor(tokenize) {
    this.#tokenize = tokenize;
  }

  refresh() {
    clearTimeout(this.#timer);
    if (!$("#prompt").hidden) this.#timer = setTimeout(() => this.#fetch(), SETTLE_MS);
  }

  async #fetch() {
    const turn = ++this.#asked;
    try {
      const prompt = await this.#tokenize();
      if (turn === this.#asked) showTokens(prompt);
    } catch (error) {
      if (turn === this.#asked) show([], "", sentence(error.message));
    }
  }
}

function showTokens({ count, tokens, token_strs: texts, control }) {
  const from = Math.max(0, count - MAX_SHOWN);
  const chips = tokens.slice(from).flatMap((id, index) => chip(id, texts[from + index], control[from + index]));
  const summary = `${counted(count, "token")}, ${control.filter(Boolean).length} of them control`;
  show(chips, from ? `${summary}. The last ${MAX_SHOWN.toLocaleString("en")} are shown.` : summary, "");
}

function show(chips, summary, problem) {
  const list = $("#tokens");
  const atEnd = list.scrollHeight - list.clientHeight - list.scrollTop < 24;
  list.replaceChildren(element("div", "", ...chips));
  if (atEnd) list.scrollTop = list.scrollHeight; // the draft is at the end
  $("#token-count").textContent = summary;
  $("#prompt-problem").textContent = problem;
}

function chip(id, text, isControl) {
  const node = element(isControl ? "mark" : "span", "token", text.replaceAll("\n", "↵"));
  node.dataset.id = id;
  node.title = `${isControl ? "Control" : "Text"} token ${id}`;
  return text.includes("\n") ? [node, element("br", "")] : [node];
}
