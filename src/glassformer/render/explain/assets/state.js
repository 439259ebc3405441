// The views, and what the reader has chosen in each.
//
// A view is { name, chapter, draw(own) }. Its name is the key of its tab's label. It may have:
//   isShown()   unset, it is shown unless data[name] is null
//   fields      { key: (own) => field }: what the reader can choose. Each sees those before it
//   steps()     the steps that it walks through, in order. See walk.js
//   layerBy(n)  what the keys [ and ] do

const CHAPTERS = [
  "tokens", "forward", "attention", "prediction", "choosing", "backward", "training", "accounts",
];

const allViews = [];
const controls = []; // { name, fields, draw(own) }, drawn above every view

function addView(view) {
  const walk = view.steps && { fields: { ...walkFields(view), ...view.fields }, layerBy: walkLayers };
  allViews.push({ isShown: () => data[view.name] !== null, ...view, ...walk });
}

const addControls = (part) => controls.push(part);

const viewsOf = (chapter) => allViews.filter((view) => view.chapter === chapter && view.isShown());
const shownViews = () => CHAPTERS.flatMap(viewsOf);
const viewNamed = (name) => shownViews().find((view) => view.name === name);
const currentView = () => viewNamed(state.view) ?? viewNamed("forward");

// A field is { initial, read(text) }. `read` gives undefined for a value that it cannot take, so
// an old address, or a choice that new data has outdated, falls back to the initial one.

const oneOf = (values, initial = values[0]) =>
  ({ initial, read: (text) => values.find((value) => String(value) === text) });

const between = (least, most, initial) =>
  ({ initial, read: (text) => (text && least <= +text && +text <= most ? +text : undefined) });

const anyText = (initial = "") => ({ initial, read: (text) => text });

/** [row, column] */
function cellIn(rows, columns, initial = null) {
  const read = (text) => {
    const cell = text.match(/^(\d+),(\d+)$/)?.slice(1).map(Number);
    return cell && cell[0] < rows && cell[1] < columns ? cell : undefined;
  };
  return { initial, read };
}

const state = { view: null, wishes: {} }; // what the reader asked for, by the name of the part

/** The value of each of a part's fields, and which of them are not the initial ones. */
function settle({ name, fields = {} }) {
  const [values, changed] = [{}, {}];
  for (const [key, fieldOf] of Object.entries(fields)) {
    const { initial, read } = fieldOf(values);
    const wish = state.wishes[name]?.[key] ?? null;
    values[key] = (wish === null ? null : read(String(wish))) ?? initial;
    if (String(values[key]) !== String(initial)) changed[key] = values[key];
  }
  return { values, changed };
}

const FIRST_LANGUAGE = document.documentElement.lang;
const preferences = {
  name: "preferences",
  fields: {
    lang: () => oneOf(Object.keys(data.stories), FIRST_LANGUAGE),
    theme: () =>
      oneOf(["light", "dark"], matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"),
  },
};

/** Sets state.language, state.theme, and state.own, which holds the fields of the view on show. */
function settleState() {
  const { lang: language, theme } = settle(preferences).values;
  Object.assign(state, { language, theme, view: currentView().name });
  state.own = settle(currentView()).values;
}

/** Chooses in the view on show, or in the part that is named. Null stands for the initial value. */
function change(wishes, name = state.view) {
  state.wishes[name] = { ...state.wishes[name], ...wishes };
  draw();
  writeAddress();
}

function goTo(view, wishes = {}) {
  state.view = view;
  change(wishes);
}
