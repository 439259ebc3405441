// Small builders for the page. Text only ever enters as text nodes, never as markup.

function fill(node, attributes, children) {
  node.handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = node.handlers[name] = (event) => void value(event);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const element = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const box = (className, ...children) => element("div", { class: className }, children);
const muted = (text) => element("span", { class: "muted" }, text);
const heading = (key) => element("h2", {}, say(key));
const prose = (key) => element("p", { class: "prose" }, story().passages[key]);

/** Buttons of which one is pressed. `options` holds [value, caption] pairs. */
function choices(id, options, chosen, choose) {
  return options.map(([value, caption]) => {
    const onclick = () => choose(value);
    const attributes = { id: `${id}-${value}`, "aria-pressed": value === chosen, onclick };
    return element("button", attributes, caption);
  });
}

const chips = (id, label, options, chosen, choose) =>
  element("div", { class: "chips", role: "group", "aria-label": label },
    label && element("span", {}, label), choices(id, options, chosen, choose));

function rangeInput(id, label, { min, max, step = 1 }, value, set) {
  const oninput = (event) => set(Number(event.target.value));
  return element("input",
    { id, type: "range", min, max, step, value, "aria-label": label, oninput });
}

/** `limits` is { min, max, step }, and `text` is the value as the reader sees it. */
function slider(id, label, limits, value, set, text = value) {
  const input = rangeInput(id, label, limits, value, set);
  input.ariaValueText = text;
  return element("label", { class: "slider" },
    element("span", {}, label), input, element("b", {}, text));
}

/** `options` holds [value, caption] pairs. */
function dropdown(id, label, options, chosen, choose) {
  const items = options.map(([value, caption]) =>
    element("option", value === chosen ? { selected: "" } : {}, caption));
  const onchange = (event) => choose(options[event.target.selectedIndex][0]);
  return element("label", { class: "dropdown" },
    muted(label), element("select", { id, onchange }, items));
}

const numbered = (length) => range(length).map((index) => [index, index]);

/** Large numbers, each over its caption. */
const headlines = (...pairs) => box("figures",
  pairs.map(([value, caption]) => box("card", element("b", {}, value), muted(caption))));

const SMALL_TYPE = {
  "ᵀ": ["sup", "T"], "ᵢ": ["sub", "i"], "ₖ": ["sub", "k"], "₁": ["sub", "1"], "₂": ["sub", "2"],
  "ⱼ": ["sub", "j"], "ₜ": ["sub", "t"], "ₕ": ["sub", "h"],
};

/** Text with its plain powers and indices set as real ones. */
function typeset(text) {
  const small = (part) =>
    SMALL_TYPE[part] ?? (part[0] === "^" ? ["sup", part.slice(2, -1)] : ["sub", part.slice(1)]);
  return text.split(/(\^\(.*?\)|(?<=[WbXΔ])_[A-Za-z]+|[ᵀᵢₖ₁₂ⱼₜₕ])/).map((part, index) =>
    (index % 2 ? element(small(part)[0], {}, small(part)[1]) : part));
}

const formula = (text) => box("formula", typeset(text));
const codeBlock = (code) => element("pre", { class: "code" }, code);

const formulaAndCode = (text, code) => box("statement", formula(text), code && codeBlock(code));

const MARKS = { passed: ["✓", "good"], failed: ["✗", "bad"], not_checked: ["?", "unsure"] };
const marked = (tag, verdict, text) =>
  element(tag, { class: MARKS[verdict][1] }, `${MARKS[verdict][0]} ${text}`);

/** What the check says of a step of the user's, or of one that differs. */
const verdictOn = (step) =>
  story().verdicts[step.name] && marked("p", step.verdict, story().verdicts[step.name]);
