// What stands around every view: the tabs, the text, and the way on.

/** The tour takes in every view, and every step of those that walk. */
const stops = () => shownViews().flatMap(({ name: view, steps }) =>
  (steps ? steps().map((step) => ({ view, step: step.name })) : { view }));

const currentStop = () =>
  stops().findIndex(({ view, step }) => view === state.view && (!step || step === state.own.step));

function goToStop(index) {
  const { view, step } = stops()[index] ?? {};
  if (view) goTo(view, step && { step, cell: null });
}

/** Where the reader is, from the view down to the step. */
const whereabouts = () => [say(state.view), ...(currentView().steps ? placeInWalk() : [])];

const prefer = (wishes) => change(wishes, preferences.name);

function header() {
  const languages = Object.entries(data.stories)
    .map(([code, { labels }]) => [code, labels.language]);
  const onclick = () => prefer({ theme: state.theme === "dark" ? "light" : "dark" });
  const theme = { id: "theme", title: say("theme"), "aria-label": say("theme"), onclick };
  const chapters = CHAPTERS.map(viewsOf).filter((views) => views.length).map((views) =>
    box("chapter", choices("view", views.map(({ name }) => [name, say(name)]), state.view, goTo)));
  return [
    element("h1", {}, say("title")),
    element("nav", { "aria-label": say("chapters") }, chapters),
    box("chips",
      choices("language", languages, state.language, (lang) => prefer({ lang })),
      element("button", theme, "◐")),
  ];
}

function intro() {
  const quoted = (key, text) =>
    element("p", { class: "quoted" }, element("span", {}, say(key)), element("bdi", {}, text));
  const unmet = say("unmet", { wishes: state.unmet.join(say("comma")) });
  return [
    element("p", {}, element("b", {}, data.model), " · ", story().passages.summary),
    quoted(hasSource ? "source" : "text", data.text),
    data.target !== null && quoted("target", data.target),
    element("p", { class: "muted" }, story().notes.join(say("separator"))),
    state.unmet.length > 0 && element("p", { id: "unmet", class: "unsure", role: "alert" }, unmet),
  ];
}

/** Only those that work in this view. */
function keysOnOffer() {
  const keys = ["key_step", currentView().layerBy && "key_layer", "key_view", "key_language"];
  const n = Math.min(9, shownViews().length);
  return keys.filter(Boolean).map((key) => say(key, { n })).join(" · ");
}

function footer() {
  const [stop, last] = [currentStop(), stops().length - 1];
  const button = (id, to, ...caption) => {
    const onclick = () => goToStop(to);
    const node = element("button", { id, "aria-label": say(id), onclick }, caption);
    return Object.assign(node, { disabled: to < 0 || to > last });
  };
  const tour = rangeInput("slider", say("tour"), { min: 0, max: last }, stop, goToStop);
  tour.ariaValueText = whereabouts().join(" · ");
  return [
    button("previous", stop - 1, "←", element("span", {}, ` ${say("previous")}`)),
    tour,
    element("span", { class: "muted progress" },
      element("b", {}, say(state.view)), ` ${stop + 1} / ${last + 1}`),
    element("span", { class: "muted keys" }, keysOnOffer()),
    button("next", stop + 1, element("span", {}, `${say("next")} `), "→"),
  ];
}
