// A figure that is larger than its room scrolls, under labels that stay.

let scrolledTo = new Map();

const scrollKey = (plot, place) => `${place} ${plot.id} ${plot.scrollWidth} ${plot.scrollHeight}`;

function rememberScrolling(place) {
  scrolledTo = new Map([...document.querySelectorAll(".plot")]
    .map((plot) => [scrollKey(plot, place), [plot.scrollLeft, plot.scrollTop]]));
}

/** A copy of a part of the canvas, which lies over it and sticks to the `sides` named. */
function pinned(canvas, sides, x, width, height) {
  const copy = element("canvas", { class: `pinned ${sides}`, "aria-hidden": true });
  penFor(copy, width, height).drawImage(canvas, -x, 0, canvas.clientWidth, canvas.clientHeight);
  return copy;
}

function pinEdges(plot, { left, top, right }) {
  const canvas = plot.querySelector("canvas");
  const { clientWidth: width, clientHeight: height } = canvas;
  const [isWide, isTall] = [width > plot.clientWidth, height > plot.clientHeight];
  const sides = isWide ? [["left", 0, left], ["right", width - right, right]] : [];
  const columns = sides.filter(([, , size]) => size > 0);
  plot.style.scrollPadding = `${top}px ${right}px 0 ${left}px`;
  fill(canvas.parentNode, {}, [
    columns.map(([side, x, size]) => pinned(canvas, side, x, size, height)),
    isTall && pinned(canvas, "top", 0, width, top),
    isTall && columns.map(([side, x, size]) => pinned(canvas, `${side} top`, x, size, top)),
  ]);
}

/** To where the reader left it, or else just far enough to show the chart's first cell. */
function arrangeScrolling(plot, chart) {
  if (chart?.edges) plot.classList.add("bounded");
  if (plot.scrollWidth <= plot.clientWidth && plot.scrollHeight <= plot.clientHeight) return;
  plot.previousSibling.append(element("span", { class: "scrolls" }, say("scrolls")));
  if (chart?.edges) pinEdges(plot, chart.edges);
  const earlier = scrolledTo.get(scrollKey(plot, currentPlace()));
  if (earlier) return plot.scrollTo(...earlier);
  if (!chart?.start) return;
  const { x, y, width, height } = chart.placeOf(...chart.start);
  const spare = 3 * look.rem; // for a label that slants past its cell
  const right = x + width + (chart.edges?.right ?? 0) + spare;
  plot.scrollTo(right - plot.clientWidth, y + height + spare - plot.clientHeight);
}
