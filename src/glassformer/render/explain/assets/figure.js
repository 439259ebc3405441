// A captioned canvas.
//
// `paint(canvas, width)` draws it, and returns its chart, through which the pointer, the keys and
// a screen reader all read it. A chart is { rows, columns } and:
//   placeOf(row, column)    a cell's { x, y, width, height } on the canvas
//   cellAt(x, y)            [row, column], or null
//   describe(row, column)   what the cell says
// It may have:
//   pick(row, column)       on a click, or Enter
//   highlight(cell)         as the reader comes to a cell, and with null as they leave
//   start                   the cell that must be in view, where the keys begin
//   edges                   { left, top, right }: the pixels that stay while the rest scrolls
//   notes                   a few words each on how to read it, such as its axes' names
//   legend                  { low, high, colours }

const painters = new WeakMap(); // a figure is painted once it is in the page and knows its width

/** What a reader can do with a figure. A saved picture leaves it out. */
const hint = (text) => element("p", { class: "muted hint" }, text);

function legendOf({ low, high, colours }) {
  const ramp = element("i", { style: `background: linear-gradient(90deg, ${colours})` });
  return element("span", { class: "legend" }, low, ramp, high);
}

function figure(title, detail, paint, ...below) {
  const canvas = element("canvas", { "aria-hidden": true });
  const label = [title, detail].filter(Boolean).join(" · ");
  const plot = element("div", { class: "plot", tabindex: 0, role: "img", "aria-label": label },
    box("sheet", canvas));
  const [key, remarks] = [box("key"), box("remarks", below)];

  painters.set(plot, (width) => {
    const chart = paint(canvas, width);
    const name = canvas.namelessToken;
    if (name) remarks.prepend(element("p", { class: "muted" }, say("nameless", { name })));
    fill(key, {}, [chart?.notes?.map(muted), chart?.legend && legendOf(chart.legend)]);
    if (chart?.describe) followReader(plot, canvas, chart);
    return chart;
  });

  const onclick = () => savePicture(title, detail, (copy) => paint(copy, plot.clientWidth), remarks);
  const icon = shape("path", { d: "M8 2v8M5 7l3 3 3-3M2.5 11v2.5h11V11" });
  const save = element("button",
    { class: "save", title: say("save"), "aria-label": `${say("save")}: ${title}`, onclick },
    shape("svg", { viewBox: "0 0 16 16" }, icon));
  const caption = element("figcaption", {}, element("b", {}, typeset(title)), muted(detail), save);
  return element("figure", { class: "card" }, caption, key, plot, remarks);
}

/** All are measured before any is painted, so that the browser need not lay out between them. */
function paintFigures() {
  const plots = [...document.querySelectorAll(".plot")].filter((plot) => painters.has(plot));
  const widths = plots.map((plot) => plot.clientWidth);
  const charts = plots.map((plot, index) => {
    plot.id = `figure-${index}`;
    return painters.get(plot)(widths[index]);
  });
  plots.forEach((plot, index) => arrangeScrolling(plot, charts[index]));
}
