// The side panel, which shows the prompt, the settings or neither. On a phone it covers the transcript.

import { $ } from "./dom.js";
import { load, save } from "./storage.js";

const narrow = matchMedia("(max-width: 899px)"); // as in style.css

/** Fires `change` when another view is shown. */
export class Panel extends EventTarget {
  #buttons = document.querySelectorAll(".bar [aria-controls]");

  constructor() {
    super();
    for (const button of this.#buttons) {
      button.addEventListener("click", () => this.show(button.ariaExpanded === "true" ? "" : button.value));
    }
    this.show(narrow.matches ? "" : load("panel", "prompt"));
  }

  show(name) {
    for (const button of this.#buttons) {
      button.ariaExpanded = button.value === name;
      $(`#${button.value}`).hidden = button.value !== name;
    }
    $("#panel").hidden = !name;
    save("panel", name);
    this.dispatchEvent(new Event("change"));
  }

  uncoverTranscript() {
    if (narrow.matches) this.show("");
  }
}
