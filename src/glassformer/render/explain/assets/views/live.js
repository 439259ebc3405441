// The served page: the reader's own text, the next token, heads switched off, and the cost.

const limits = { longest: 0, cost: null }; // what the controls may offer
fetch("page/limits").then((reply) => reply.json()).then((found) => {
  Object.assign(limits, found);
  draw();
});

/** Asks the server one question at a time. A new one withdraws the last, whose answer is dropped. */
function asker(path) {
  let [latest, controller] = [null, null];
  const self = {
    error: null,
    withdraw() {
      controller?.abort();
      latest = self.error = null;
    },
    async ask(question, take) {
      if (JSON.stringify(question) === latest) return;
      self.withdraw();
      latest = JSON.stringify(question);
      const { signal } = (controller = new AbortController());
      const body = JSON.stringify({ lang: state.language, ...question });
      const answer = await fetch(path, { method: "POST", body, signal })
        .then((reply) => reply.json())
        .catch(() => ({ error: { message: say("no_server") } }));
      if (signal.aborted) return;
      self.error = answer.error?.message ?? null;
      if (self.error) draw();
      else take(answer);
    },
    /** What stands in for an answer that has not come. */
    status() {
      if (!self.error) return element("p", { class: "muted", role: "status" }, say("computing"));
      const onclick = () => {
        self.withdraw();
        draw();
      };
      return box("chips", element("p", { class: "bad", role: "alert" }, self.error), element("button", { onclick }, say("retry")));
    },
  };
  return self;
}

// The trace. A costly chapter is left out of it until its view is opened.

const traces = asker("page/trace");
const listed = (text) => (text ? text.split(",") : []);
const questionOf = ({ text, target, added, off }) => ({ text, target, added: listed(added).map(Number), off: listed(off) });
const chapterOf = (view) => view.needs ?? view.name;
const isLeftOut = (view) => data.left_out.includes(chapterOf(view));

// The question that the data on show answers, and every answer to it so far, by its chapter.
let shown = { key: JSON.stringify(questionOf({ text: "", target: "" })), byChapter: {} };

let toMap = null; // the question whose heads the reader has asked to measure, which takes seconds

function chapterWanted(view, key) {
  if (view.name === "maps") return key === toMap ? "maps" : null;
  return view.isAwaited || shown.byChapter[chapterOf(view)] ? chapterOf(view) : null;
}

/** Asks for what the controls and the view want, unless it is on show. Then it returns true. */
function keepUp(question) {
  const key = JSON.stringify(question);
  const chapter = chapterWanted(currentView(), key);
  const known = key === shown.key && (chapter ? shown.byChapter[chapter] : data);
  if (known) traces.withdraw();
  if (known && known !== data) queueMicrotask(() => show(known));
  if (known) return true;
  traces.ask({ ...question, chapter }, (answer) => {
    if (key !== shown.key) shown = { key, byChapter: {} };
    if (chapter) shown.byChapter[chapter] = answer;
    show(answer);
  });
  return false;
}

// Each view gets a stand-in, which keeps its tab and its address while its chapter is left out.
allViews.splice(0).forEach((view) => {
  const { name, chapter, needs } = view;
  const wasFetched = () => Boolean(shown.byChapter[chapterOf(view)]);
  const isReady = () => !isLeftOut(view) && view.isShown();
  allViews.push({ ...view, isShown: isReady }, {
    name,
    chapter,
    needs,
    isAwaited: true,
    isShown: () => !isReady() && (isLeftOut(view) || wasFetched()),
    draw: () => box("stack", heading(name), isLeftOut(view) ? traces.status() : muted(say("no_such_view"))),
  });
});

// The controls

const typed = {}; // what the reader has typed and not yet sent, by its field
let drawnTexts = null;

function textField(name, label, own, placeholder) {
  const oninput = (event) => (typed[name] = event.target.value);
  const onkeydown = (event) => {
    // Safari ends an input method's composing before the Enter that confirms it, and marks that 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  };
  const id = `live-${name}`;
  afterDrawing(() => { // a field that is in hand outlives the drawing
    const field = document.getElementById(id);
    if (field.value !== (typed[name] ?? own[name])) field.value = typed[name] ?? own[name];
  });
  return element("label", {}, muted(label), element("textarea", { id, rows: 1, dir: "auto", placeholder, oninput, onkeydown }));
}

function textForm(own) {
  const texts = JSON.stringify([own.text, own.target]);
  if (texts !== drawnTexts) typed.text = typed.target = undefined;
  drawnTexts = texts;
  const onsubmit = (event) => {
    event.preventDefault();
    const whole = (name) => (typed[name] ?? own[name]).toWellFormed().replace(/^\s+$/, "");
    change({ text: whole("text"), target: whole("target"), added: null }, "live");
  };
  return element("form", { onsubmit },
    textField("text", say(hasSource ? "source" : "text"), own, say("type_a_text")),
    textField("target", say("target"), own, say("optional")),
    element("button", { id: "live-run" }, say("run")));
}

function nextTokens(own, isCurrent) {
  const added = listed(own.added);
  const set = (ids) => change({ added: ids.join(",") }, "live");
  // A translator that shows its own translation starts a new one, from its first token.
  const place = hasSource && !own.target && !added.length ? 0 : -1;
  const disabled = !isCurrent || (place < 0 && data.tokens.T.length >= limits.longest);
  const guesses = data.guesses.ids.at(place).slice(0, 5).map((id, rank) => {
    const caption = [element("bdi", {}, data.names[id]), " ", muted(percent(data.guesses.probabilities.at(place)[rank]))];
    const onclick = (event) => event.currentTarget.ariaDisabled === "true" || set([...added, id]);
    return element("button", { id: `live-add-${rank}`, "aria-disabled": disabled, onclick }, caption);
  });
  const undo = element("button", { id: "live-undo", onclick: () => set(added.slice(0, -1)) }, say("undo_token"));
  return box("chips", element("span", {}, say(place < 0 ? "add_token" : "first_token")), guesses, added.length > 0 && undo);
}

function nameOfHead({ topic, layer, head }) {
  const stack = { cross_weights: "cross.", encoder_weights: hasSource ? "encoder." : "" }[topic] ?? "";
  return `${stack}${layer}.${head}`;
}

const headsOff = () => listed(settle(liveControls).values.off);

function toggleHead(name) {
  const off = headsOff();
  change({ off: (off.includes(name) ? off.filter((other) => other !== name) : [...off, name]).join(",") }, "live");
}

function headChips() {
  const onclick = () => {
    clickAction = "switch_off";
    goTo("attention_view");
    document.getElementById("click-switch_off")?.scrollIntoView({ block: "nearest" });
  };
  const restore = (name) =>
    element("button", { id: `live-on-${name}`, "aria-pressed": true, title: say("switch_on"), onclick: () => toggleHead(name) }, `${name} ✕`);
  return box("chips", element("span", {}, say("heads_off")), headsOff().map(restore),
    element("button", { id: "live-heads", onclick }, say("choose_heads")));
}

const liveControls = {
  name: "live",
  fields: { text: () => anyText(), target: () => anyText(), added: () => anyText(), off: () => anyText() },
  draw(own) {
    const [question, view] = [questionOf(own), currentView()];
    const [isAnswered, key] = [keepUp(question), JSON.stringify(question)];
    const isCurrent = key === shown.key;
    const measure = () => {
      toMap = key;
      draw();
    };
    document.body.ariaBusy = !isCurrent;
    return box("card live", textForm(own),
      box("row",
        limits.longest > 0 && nextTokens(own, isCurrent),
        headChips(),
        view.name === "maps" && key !== toMap && box("chips", element("button", { id: "live-maps", onclick: measure }, say("measure_heads"))),
        !isAnswered && !view.isAwaited && traces.status()));
  },
};
controls.unshift(liveControls); // so that it does not move when others come and go

headActions.push({
  name: "switch_off",
  act: (head) => toggleHead(nameOfHead(head)),
  isMarked: (head) => headsOff().includes(nameOfHead(head)),
});

// The cost. The report is the server's own page, in a shadow root that keeps the styles apart.

const costs = asker("page/cost");
const report = element("div", { id: "cost-report" });
report.attachShadow({ mode: "open" });
const IN_OUR_COLOURS = `<style>
  .glassformer-cost { --ink: inherit; --line: inherit; --good: inherit; --bad: inherit;
    --faint: var(--muted); --paper: var(--card); --panel: var(--page); border-radius: 0.7rem; }
</style>`;
let costed = null; // the question that the report answers

function costView(own) {
  const question = { ...own, lang: state.language };
  const isCurrent = costed === JSON.stringify(question);
  // The verdict comes first, and the slower charts after it.
  costs.ask({ ...question, charts: isCurrent }, ({ html }) => {
    const opened = [...report.shadowRoot.querySelectorAll("details")].map((line) => line.open);
    report.shadowRoot.innerHTML = html + IN_OUR_COLOURS;
    if (isCurrent) report.shadowRoot.querySelectorAll("details").forEach((line, index) => (line.open = opened[index]));
    costed = JSON.stringify(question);
    draw();
  });
  report.ariaBusy = !isCurrent;
  const values = (key) => limits.cost[key][0];
  const sizes = (key) => slider(`cost-${key}`, say(`cost_${key}`), { min: 0, max: values(key).length - 1 },
    values(key).indexOf(own[key]), (index) => change({ [key]: values(key)[index] }), count(own[key]));
  const named = (key) => values(key).map((name) => [name, name]);
  return box("stack",
    box("card row live",
      sizes("batch"),
      sizes("seq"),
      chips("cost-precision", say("cost_precision"), named("precision"), own.precision, (precision) => change({ precision })),
      dropdown("cost-gpu", "GPU", named("gpu"), own.gpu, (gpu) => change({ gpu }))),
    costs.error && costs.status(),
    report);
}

addView({
  name: "cost",
  chapter: "accounts",
  isShown: () => true,
  fields: Object.fromEntries(["batch", "seq", "precision", "gpu"].map((key) =>
    [key, () => (limits.cost ? oneOf(...limits.cost[key]) : anyText())])),
  draw: (own) => (limits.cost ? costView(own) : costs.status()),
});
