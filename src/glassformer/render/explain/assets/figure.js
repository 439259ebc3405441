// A captioned canvas: its colours, its tooltip, and saving it as a picture.

const unpainted = []; // a figure is painted once it is in the page and knows its width
const look = {};

function readLook() {
  const style = getComputedStyle(document.documentElement);
  look.rem = parseFloat(style.fontSize);
  look.of = (name) => style.getPropertyValue(`--${name}`).trim();
  for (const name of ["card", "ink", "muted", "line", "accent", "latin"]) look[name] = look.of(name);
  for (const name of ["zero", "negative", "positive", "share"]) {
    look[name] = look.of(name).match(/\w\w/g).map((pair) => parseInt(pair, 16));
  }
}

/** The colour `amount` of the way from zero to `end`. */
function blend(end, amount) {
  const part = Math.min(1, amount);
  return `rgb(${look.zero.map((zero, channel) => Math.round(zero + (end[channel] - zero) * part))})`;
}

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

function figure(title, detail, paint, ...below) {
  const canvas = element("canvas", { role: "img", "aria-label": `${title} ${detail}` });
  const plot = box("plot", canvas);
  const icon = shape("svg", { viewBox: "0 0 16 16" }, shape("path", { d: "M8 2v8M5 7l3 3 3-3M2.5 11v2.5h11V11" }));
  const onclick = () => savePicture(canvas, title, detail);
  const save = element("button", { class: "save", title: say("save"), "aria-label": say("save"), onclick }, icon);
  unpainted.push(() => paint(canvas, plot.clientWidth));
  const caption = element("figcaption", {}, element("b", {}, title), muted(detail), save);
  return element("figure", { class: "card" }, caption, plot, below);
}

/** Sizes a canvas in CSS pixels, with enough real ones for a slide, and returns its pen. */
function penFor(canvas, width, height) {
  const density = Math.min(Math.max(2, devicePixelRatio), Math.sqrt(16e6 / (width * height)));
  canvas.width = Math.ceil(width * density);
  canvas.height = Math.ceil(height * density);
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(density, density);
  pen.textBaseline = "middle";
  return pen;
}

const ruler = document.createElement("canvas").getContext("2d");

function widest(texts, size) {
  ruler.font = `${size}px ${look.latin}`;
  return Math.max(0, ...texts.map((text) => ruler.measureText(text).width));
}

/** Text that would pass `room` pixels ends in an ellipsis. */
function write(pen, text, x, y, { size, colour = look.ink, align = "center", room = Infinity, bold = false }) {
  pen.font = `${bold ? "600 " : ""}${size}px ${look.latin}`;
  pen.fillStyle = colour;
  pen.textAlign = align;
  const characters = [...String(text)];
  let shown = characters.join("");
  while (characters.length > 1 && room < Infinity && pen.measureText(shown).width > room + 1) {
    characters.pop();
    shown = `${characters.join("")}…`;
  }
  pen.fillText(shown, x, y);
}

function showTip(event, text) {
  const tip = document.getElementById("tip");
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = "0";
  const above = event.clientY - tip.offsetHeight - 12;
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${above > 0 ? above : event.clientY + 20}px`;
}

function savePicture(canvas, title, detail) {
  const margin = look.rem;
  const subject = `${data.model} · ${document.querySelector("#view h2").textContent}`;
  const captions = [subject, `${title}   ${detail}`];
  const width = Math.max(canvas.clientWidth, 1.1 * widest(captions, look.rem)) + 2 * margin;
  const height = canvas.clientHeight + 5.5 * margin;
  const picture = element("canvas");
  const pen = penFor(picture, width, height);
  pen.fillStyle = look.card;
  pen.fillRect(0, 0, width, height);
  write(pen, captions[0], margin, 1.5 * margin, { size: look.rem, align: "left", bold: true });
  write(pen, captions[1], margin, 3 * margin, { size: 0.85 * look.rem, align: "left", colour: look.muted });
  pen.drawImage(canvas, margin, 4.5 * margin, canvas.clientWidth, canvas.clientHeight);
  const name = state.own.step ?? state.view;
  element("a", { href: picture.toDataURL("image/png"), download: `${name}.png` }).click();
}
