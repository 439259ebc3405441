// A matrix as coloured cells, with its numbers where they fit and under the pointer always.
//
// A map is { rows, columns, at(row, column) }, and may have:
//   rowLabels, columnLabels   tokens, in place of indices
//   scale                     "share" for 0 to 1, "size" for 0 to the largest; unset, signed
//   leastLimit                the scale reaches at least this far
//   text, tip                 (row, column) -> what a cell, or its tooltip, says
//   outlined                  (row, column) -> whether to ring the cell
//   mark                      { rows: [from, to], columns: [from, to] } to frame; unset is all
//   pick                      (row, column), on a click
//   cell, height              in rem: the [least, most] width of a cell, and the map's height
//   byRow                     colour each row on a scale of its own
//   bare                      no legend

const heatmap = (map) => (canvas, width) => {
  const grid = layOut(map, width);
  const pen = penFor(canvas, grid.width, grid.height);
  const limit = colourLimit(map);
  paintCells(pen, map, grid, limit);
  paintLabels(pen, map, grid);
  if (map.mark) paintMark(pen, map, grid);
  if (!map.bare) paintLegend(pen, map, grid, limit);
  followPointer(canvas, map, grid);
};

const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

function layOut(map, room) {
  const { rem } = look;
  const size = (map.rows <= 8 && room > 30 * rem ? 0.9 : 0.8) * rem;
  const rowLabels = map.rowLabels?.slice(0, map.rows) ?? range(map.rows);
  const left = Math.min(widest(rowLabels, size), Math.max(5 * rem, room / 5)) + 0.6 * rem;
  const [least, most] = map.cell ?? [map.columnLabels ? 0.6 : 0.15, 3.8];
  const labelWidth = Math.min(5.5 * rem, widest(map.columnLabels?.slice(0, map.columns) ?? [], size));
  const fitted = (spare) => clamp((room - left - spare) / map.columns, least * rem, Math.max(most * rem, labelWidth + 8));
  const slanted = !map.text && labelWidth > 0 && labelWidth > fitted(2) - 4;
  const overhang = slanted ? 0.5 * labelWidth : 2;
  const cellWidth = fitted(overhang);
  const lowest = map.text ? 1.1 * rem : map.rowLabels ? 0.62 * rem : 1.5;
  const highest = clamp(cellWidth, (map.rowLabels ? 1.3 : 0.5) * rem, (map.text ? 4 : map.columnLabels ? 3.2 : 2) * rem);
  const cellHeight = clamp(((map.height ?? 18) * rem) / map.rows, lowest, highest);
  const top = slanted ? 0.87 * labelWidth + rem : 1.3 * rem;
  const bottom = top + map.rows * cellHeight;
  const width = Math.floor(Math.max(left + map.columns * cellWidth + overhang, left + 11 * rem));
  const height = bottom + (map.bare ? 3 : 1.5 * rem);
  return { size, rowLabels, left, top, bottom, cellWidth, cellHeight, slanted, labelWidth, width, height };
}

/** A few huge values would wash out the rest, so a large signed map saturates at its top 1%. */
function colourLimit(map) {
  if (map.scale === "share") return 1;
  const cells = range(map.rows * map.columns).map((index) => map.at(Math.floor(index / map.columns), index % map.columns));
  const sizes = Float64Array.from(cells.filter(Number.isFinite), Math.abs).sort();
  const rank = map.scale || sizes.length < 400 ? sizes.length - 1 : Math.floor(0.99 * sizes.length);
  return Math.max(map.leastLimit ?? 0, sizes[rank] || sizes.at(-1)) || 1;
}

/** Unsigned values are bent upward, which keeps small ones visible. */
const strength = (map, value, limit) => (map.scale ? (value / limit) ** 0.7 : Math.abs(value) / limit);
const hue = (map, value) => (map.scale ? look.share : value < 0 ? look.negative : look.positive);

function paintCells(pen, map, grid, whole) {
  const { cellWidth, cellHeight } = grid;
  const gap = Math.min(cellWidth, cellHeight) > 9 ? 1 : -0.3;
  const hasText = map.text || (cellWidth >= 1.8 * look.rem && cellHeight >= 0.85 * look.rem);
  const size = map.text ? clamp(cellHeight / 3.4, 0.85 * look.rem, 1.1 * look.rem) : Math.min(clamp(cellHeight / 3, 0.85 * look.rem, look.rem), cellWidth / 3.2);
  for (let row = 0; row < map.rows; row++) {
    const limit = map.byRow ? colourLimit({ ...map, rows: 1, at: (_, column) => map.at(row, column) }) : whole;
    for (let column = 0; column < map.columns; column++) {
      const value = map.at(row, column);
      const [x, y] = [grid.left + column * cellWidth, grid.top + row * cellHeight];
      const amount = Number.isFinite(value) ? strength(map, value, limit) : 0;
      pen.fillStyle = Number.isFinite(value) ? blend(hue(map, value), amount) : look.card;
      pen.fillRect(x, y, cellWidth - gap, cellHeight - gap);
      if (map.outlined?.(row, column)) frame(pen, x + 1, y + 1, cellWidth - 3, cellHeight - 3, look.of("attention"));
      if (!hasText) continue;
      const colour = amount > 0.62 ? look.card : Number.isFinite(value) && value ? look.ink : look.muted;
      const [first, second] = [map.text?.(row, column) ?? brief(value, limit)].flat();
      const [centre, middle] = [x + cellWidth / 2, y + cellHeight / 2];
      const both = second && cellHeight > 2.2 * size;
      write(pen, first, centre, middle - (both ? 0.5 * size : 0), { size, colour, room: map.text && cellWidth - 6 });
      if (both) write(pen, second, centre, middle + 0.7 * size, { size: 0.8 * size, colour });
    }
  }
}

function paintLabels(pen, map, grid) {
  const { left, top, cellWidth, cellHeight, size } = grid;
  const style = (tokens, cell) =>
    tokens ? { size: Math.min(size, 0.95 * cell) } : { size: 0.85 * size, colour: look.muted };
  const stride = (tokens, cell, needed) => (tokens ? 1 : 2 ** Math.max(0, Math.ceil(Math.log2(needed / cell))));

  for (let row = 0; row < map.rows; row += stride(map.rowLabels, cellHeight, 1.2 * size)) {
    const options = { ...style(map.rowLabels, cellHeight), align: "right", room: left - 0.5 * look.rem };
    write(pen, grid.rowLabels[row], left - 0.4 * look.rem, top + (row + 0.5) * cellHeight, options);
  }
  for (let column = 0; column < map.columns; column += stride(map.columnLabels, cellWidth, 2 * size)) {
    const label = map.columnLabels?.[column] ?? column;
    const options = style(map.columnLabels, cellWidth);
    pen.save();
    pen.translate(left + (column + 0.5) * cellWidth, top - (grid.slanted ? 0.4 : 0.75) * size);
    if (grid.slanted) pen.rotate(-Math.PI / 3);
    const room = grid.slanted ? grid.labelWidth : map.columnLabels && cellWidth - 2;
    write(pen, label, 0, 0, { ...options, align: grid.slanted ? "left" : "center", room });
    pen.restore();
  }
}

function frame(pen, x, y, width, height, colour) {
  pen.strokeStyle = colour;
  pen.lineWidth = 0.13 * look.rem;
  pen.strokeRect(x, y, width, height);
}

function paintMark(pen, map, { left, top, cellWidth, cellHeight }) {
  const within = (span, size) => (span ?? [0, size]).map((edge) => Math.min(edge, size));
  const [first, last] = within(map.mark.rows, map.rows);
  const [start, end] = within(map.mark.columns, map.columns);
  if (first === last || start === end) return;
  const [width, height] = [(end - start) * cellWidth, (last - first) * cellHeight];
  frame(pen, left + start * cellWidth - 0.5, top + first * cellHeight - 0.5, width, height, look.ink);
}

function paintLegend(pen, map, { left, bottom, size }, limit) {
  const [low, high] = [map.scale ? 0 : -limit, limit].map((value) => withMinus(String(+value.toPrecision(2))));
  const options = { size: 0.85 * size, colour: look.muted, align: "left" };
  const [start, length, y] = [left + widest([low], options.size) + 5, 5 * look.rem, bottom + 0.9 * look.rem];
  for (let x = 0; x < length; x++) {
    const value = limit * (map.scale ? x / length : (2 * x) / length - 1);
    pen.fillStyle = blend(hue(map, value), strength(map, value, limit));
    pen.fillRect(start + x, y - 0.2 * look.rem, 1.5, 0.4 * look.rem);
  }
  write(pen, low, left, y, options);
  write(pen, high, start + length + 5, y, options);
}

function followPointer(canvas, map, grid) {
  const cellAt = (event) => {
    const row = Math.floor((event.offsetY - grid.top) / grid.cellHeight);
    const column = Math.floor((event.offsetX - grid.left) / grid.cellWidth);
    return row >= 0 && row < map.rows && column >= 0 && column < map.columns ? [row, column] : null;
  };
  const describe = (row, column) =>
    map.tip?.(row, column) ??
    `[${grid.rowLabels[row]}, ${map.columnLabels?.[column] ?? column}]  ${precise(map.at(row, column))}`;
  canvas.onpointermove = canvas.onpointerdown = (event) => {
    const cell = cellAt(event);
    canvas.style.cursor = cell && map.pick ? "pointer" : "";
    showTip(event, cell && describe(...cell));
  };
  canvas.onmouseleave = (event) => showTip(event, null);
  canvas.onclick = (event) => cellAt(event) && map.pick?.(...cellAt(event));
}

/** The hint about orange frames, if the map has any. */
const frameHint = ({ rows, columns, outlined }) =>
  (range(rows).some((row) => range(columns).some((column) => outlined(row, column))) ? say("outlined") : "");
