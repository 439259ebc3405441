// Reading a figure's cells, and choosing one: by pointer, by keyboard, and aloud.

let cursor = null; // { figure, cell }: where the keys are. It outlasts a drawing

const announce = (text) => (document.getElementById("spoken").textContent = text);

/** `point` is an event, or anything else with its clientX and clientY. */
function showTip(point, text) {
  const tip = document.getElementById("tip");
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = "0";
  const above = point.clientY - tip.offsetHeight - 12;
  tip.style.left = `${clamp(point.clientX + 12, 4, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${above > 0 ? above : point.clientY + 20}px`;
}

/** The tip of the cell that the keys are on, or none. */
function showCursorTip() {
  const ring = document.querySelector(".cursor");
  const { left, top } = ring?.getBoundingClientRect() ?? {};
  showTip({ clientX: left, clientY: top }, ring?.dataset.says);
}

function followPointer(canvas, chart) {
  const cellUnder = ({ clientX, clientY }) => {
    const { left, top } = canvas.getBoundingClientRect();
    return chart.cellAt(clientX - left, clientY - top);
  };
  canvas.onpointermove = canvas.onpointerdown = (event) => {
    const cell = cellUnder(event);
    canvas.style.cursor = cell && chart.pick ? "pointer" : "";
    chart.highlight?.(cell);
    showTip(event, cell && chart.describe(...cell));
  };
  canvas.onmouseleave = () => {
    chart.highlight?.(null);
    showCursorTip();
  };
  // A click does not take the focus, so the arrow keys go on turning the steps.
  canvas.onmousedown = (event) => {
    event.preventDefault();
    document.activeElement.blur();
  };
  canvas.onclick = (event) => {
    const cell = cellUnder(event);
    if (cell) chart.pick?.(...cell);
  };
}

function followKeys(plot, chart) {
  const ring = box("cursor");
  const figure = `${currentPlace()} ${plot.id}`;

  function moveTo(row, column) {
    const cell = [clamp(row, 0, chart.rows - 1), clamp(column, 0, chart.columns - 1)];
    const { x, y, width, height } = chart.placeOf(...cell);
    cursor = { figure, cell };
    ring.style = `left: ${x}px; top: ${y}px; width: ${width}px; height: ${height}px`;
    ring.dataset.says = chart.describe(...cell);
    plot.firstChild.append(ring);
    ring.scrollIntoView({ block: "nearest", inline: "nearest" });
    chart.highlight?.(cell);
    announce(ring.dataset.says);
    showCursorTip();
  }

  const begin = () => moveTo(...(cursor?.figure === figure ? cursor.cell : chart.start ?? [0, 0]));
  plot.onfocus = () => plot.matches(":focus-visible") && begin(); // not for a drag of its scroll bar
  plot.onblur = () => {
    ring.remove();
    chart.highlight?.(null);
    showCursorTip();
  };
  plot.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const pick = (...cell) => chart.pick?.(...cell);
    const action = {
      ArrowUp: (row, column) => moveTo(row - 1, column),
      ArrowDown: (row, column) => moveTo(row + 1, column),
      ArrowLeft: (row, column) => moveTo(row, column - 1),
      ArrowRight: (row, column) => moveTo(row, column + 1),
      PageUp: (row, column) => moveTo(0, column),
      PageDown: (row, column) => moveTo(Infinity, column),
      Home: (row) => moveTo(row, 0),
      End: (row) => moveTo(row, Infinity),
      Enter: pick,
      " ": pick,
      Escape: () => plot.blur(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    if (!ring.isConnected) begin();
    action(...cursor.cell);
  };
}

function followReader(plot, canvas, chart) {
  if (!chart.rows || !chart.columns) return;
  const keys = say(chart.pick ? "keys_to_choose" : "keys_to_read");
  // This role has a screen reader pass the arrow keys on.
  fill(plot, { role: "application", "aria-description": keys }, []);
  plot.after(element("p", { class: "muted figure-keys", "aria-hidden": true }, keys));
  followPointer(canvas, chart);
  followKeys(plot, chart);
}
