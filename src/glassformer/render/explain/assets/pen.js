// Drawing on a canvas, in the style sheet's colours.

const look = {};
const ruler = document.createElement("canvas").getContext("2d");

function readLook() {
  const style = getComputedStyle(document.documentElement);
  look.rem = parseFloat(style.fontSize);
  look.of = (name) => style.getPropertyValue(`--${name}`).trim();
  for (const name of ["card", "ink", "muted", "line", "accent", "latin"]) {
    look[name] = look.of(name);
  }
  for (const name of ["zero", "negative", "positive", "share"]) {
    look[name] = look.of(name).match(/\w\w/g).map((pair) => parseInt(pair, 16));
  }
}

/** Red, green and blue, `amount` of the way from zero to `end`. */
const mix = (end, amount) =>
  look.zero.map((zero, channel) => Math.round(zero + (end[channel] - zero) * Math.min(1, amount)));
const blend = (end, amount) => `rgb(${mix(end, amount)})`;

const BORROWED_COLOURS = {
  positions: "embedding",
  latent_attention: "attention",
  linear_attention: "attention",
  router: "ffn",
  experts: "ffn",
  final_norm: "norm",
  exit: "head",
  probabilities: "head",
  block: "accent",
  residual: "add",
  own: "accent",
};

/** The name of the style sheet's colour for a part of the model. */
const partColour = (part) => BORROWED_COLOURS[part] ?? part;
const tintedBy = (part) => `--part: var(--${partColour(part)})`;

/** Sizes a canvas in CSS pixels, and returns its pen. */
function penFor(canvas, width, height) {
  const wanted = canvas.density ?? Math.ceil(devicePixelRatio);
  const density = Math.min(wanted, Math.sqrt(16e6 / (width * height)));
  canvas.width = Math.ceil(width * density);
  canvas.height = Math.ceil(height * density);
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(density, density);
  pen.textBaseline = "middle";
  return pen;
}

/** Setting a font is slow, even when it is the one in use. */
function setFont(pen, size, bold = false) {
  const font = `${bold ? "600 " : ""}${size}px ${look.latin}`;
  if (pen.font !== pen.fontRead || font !== pen.fontSet) {
    pen.font = font;
    Object.assign(pen, { fontSet: font, fontRead: pen.font });
  }
}

function widest(texts, size) {
  setFont(ruler, size);
  return Math.max(0, ...texts.map((text) => ruler.measureText(text).width));
}

/** Text that would pass `room` pixels ends in an ellipsis. */
function write(pen, text, x, y, style) {
  const { size, colour = look.ink, align = "center", room = Infinity, bold = false } = style;
  setFont(pen, size, bold);
  pen.fillStyle = colour;
  pen.textAlign = align;
  const characters = [...String(text)];
  let shown = characters.join("");
  if (/^#\d+$/.test(shown)) pen.canvas.namelessToken ??= shown; // its figure explains that
  while (characters.length > 1 && room < Infinity && pen.measureText(shown).width > room + 1) {
    characters.pop();
    shown = `${characters.join("")}…`;
  }
  pen.fillText(shown, x, y);
}

function frame(pen, x, y, width, height, colour) {
  pen.strokeStyle = colour;
  pen.lineWidth = 0.13 * look.rem;
  pen.strokeRect(x, y, width, height);
}
