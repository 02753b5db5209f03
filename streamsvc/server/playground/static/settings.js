// The settings form, and the client and request that it stands for.

import { Client } from "./client.js";
import { $ } from "./dom.js";
import { load, save } from "./storage.js";

const SAMPLE_TOOLS = [
  {
    type: "function",
    function: {
      name: "get_weather",
      description: "Gives the forecast for a city.",
      parameters: {
        type: "object",
        properties: { city: { type: "string" }, days: { type: "integer" } },
        required: ["city"],
      },
    },
  },
];

/** Fires `change` when a setting is edited. */
export class Settings extends EventTarget {
  #form = $("#settings");
  #fields = this.#form.elements;

  constructor() {
    super();
    for (const [name, value] of Object.entries(load("settings", {}))) {
      if (this.#fields[name]) this.#fields[name].value = value;
    }
    if (this.#fields.apiKey.value) this.offerKey();
    this.#checkTools();
    // The listener is on each field and not on the form, since the transport's switch sits outside it.
    for (const field of this.#fields) field.addEventListener("input", () => this.#changed());
    this.#form.addEventListener("submit", (event) => event.preventDefault());
    $("#sample-tools").addEventListener("click", () => this.useSampleTools());
  }

  get transport() {
    return this.#fields.transport.value;
  }

  get valid() {
    return this.#form.checkValidity();
  }

  client() {
    return new Client({ apiKey: this.#fields.apiKey.value.trim(), transport: this.transport });
  }

  /** An empty field is left out, so that the model's own default applies. */
  request(messages) {
    const { system, temperature, maxTokens, thinking, tools } = this.#fields;
    return {
      messages: system.value.trim() ? [{ role: "system", content: system.value }, ...messages] : messages,
      tools: parseTools(tools.value),
      temperature: temperature.value ? temperature.valueAsNumber : undefined,
      max_tokens: maxTokens.value ? maxTokens.valueAsNumber : undefined,
      reasoning_effort: thinking.value || undefined,
    };
  }

  pointAtProblem() {
    this.#form.reportValidity();
  }

  offerKey() {
    $("#key-field").hidden = false;
  }

  useSampleTools() {
    this.#fields.tools.value = JSON.stringify(SAMPLE_TOOLS, null, 2);
    this.#changed();
  }

  #changed() {
    this.#checkTools();
    save("settings", Object.fromEntries(new FormData(this.#form)));
    this.dispatchEvent(new Event("change"));
  }

  #checkTools() {
    const { tools } = this.#fields;
    try {
      parseTools(tools.value);
      tools.setCustomValidity("");
    } catch (error) {
      tools.setCustomValidity(error.message);
    }
    $("#tools-problem").textContent = tools.validationMessage;
  }
}

function parseTools(text) {
  if (!text.trim()) return undefined;
  try {
    const tools = JSON.parse(text);
    return Array.isArray(tools) ? tools : [tools];
  } catch (error) {
    throw new SyntaxError(`The tools are not valid JSON: ${error.message}`);
  }
}
