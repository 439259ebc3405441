// The keys that work anywhere in the page.

function actionFor(key) {
  const languages = Object.keys(data.stories);
  const nextLanguage = languages[(languages.indexOf(state.language) + 1) % languages.length];
  const view = shownViews()[Number(key) - 1];
  if (view) return () => goTo(view.name);
  return {
    arrowleft: () => goToStop(currentStop() - 1),
    arrowright: () => goToStop(currentStop() + 1),
    "[": () => currentView().layerBy?.(-1),
    "]": () => currentView().layerBy?.(1),
    l: () => prefer({ lang: nextLanguage }),
  }[key.toLowerCase()];
}

addEventListener("keydown", (event) => {
  const { key = "", target } = event;
  const isBracket = key === "[" || key === "]"; // which many keyboards type with Alt or AltGr
  const isShortcut = event.metaKey || (event.altKey ? !isBracket : event.ctrlKey);
  const isTyped = target.matches("input:not([type=range]), textarea")
    || (target.matches("select") && !isBracket);
  const isTaken = event.defaultPrevented || (target.type === "range" && key.startsWith("Arrow"));
  const action = !isShortcut && !isTyped && !isTaken && actionFor(key);
  if (!action) return;
  event.preventDefault();
  action();
});
