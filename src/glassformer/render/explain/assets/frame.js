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

const prefer = (wishes) => change(wishes, preferences.name);

function header() {
  const languages = Object.entries(data.stories).map(([code, { labels }]) => [code, labels.language]);
  const onclick = () => prefer({ theme: state.theme === "dark" ? "light" : "dark" });
  const chapters = CHAPTERS.map(viewsOf).filter((views) => views.length).map((views) =>
    box("chapter", choices("view", views.map(({ name }) => [name, say(name)]), state.view, goTo)));
  return [
    element("h1", {}, say("title")),
    box("chips",
      choices("language", languages, state.language, (lang) => prefer({ lang })),
      element("button", { id: "theme", title: say("theme"), "aria-label": say("theme"), onclick }, "◐")),
    element("nav", {}, chapters),
  ];
}

function intro() {
  const quoted = (key, text) =>
    element("p", { class: "quoted" }, element("span", {}, say(key)), element("bdi", {}, text));
  return [
    element("p", {}, element("b", {}, data.model), " · ", story().passages.summary),
    quoted(hasSource ? "source" : "text", data.text),
    data.target !== null && quoted("target", data.target),
    element("p", { class: "muted" }, story().notes.join(say("separator"))),
  ];
}

function footer() {
  const [stop, last] = [currentStop(), stops().length - 1];
  const button = (id, by, caption) => {
    const disabled = stop + by < 0 || stop + by > last;
    return Object.assign(element("button", { id, onclick: () => goToStop(stop + by) }, caption), { disabled });
  };
  return [
    button("previous", -1, `← ${say("previous")}`),
    rangeInput("slider", say("forward"), { min: 0, max: last }, stop, goToStop),
    muted(`${stop + 1} / ${last + 1}`),
    element("span", { class: "muted keys" }, say("keys", { n: Math.min(9, shownViews().length) })),
    button("next", 1, `${say("next")} →`),
  ];
}
