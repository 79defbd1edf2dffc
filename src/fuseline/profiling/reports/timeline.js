// Draws the timeline. Times are in nanoseconds. Names reach the page only as text nodes, or on the canvas.
// Spans in a lane never overlap, so both their starts and their ends are sorted.

const GUTTER = 148, MARGIN = 14, AXIS = 28, HEADING = 24, LANE = 24, MEMORY = 64;
const ALL_LANES = 3000; // lanes get thinner beyond this height, since a canvas has a largest size
const CLOSEST = 100;

function scaled(value, step, units) {
  let unit = 0;
  for (; Math.abs(value) >= step && unit < units.length - 1; unit++) value /= step;
  return `${unit && value < 100 ? value.toPrecision(3) : Math.round(value)} ${units[unit]}`;
}
const duration = (time) => scaled(time, 1000, ["ns", "µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);

// With as many digits as tell it from a time that is `step` away.
function instant(time, step, largest) {
  const power = Math.min(3, Math.max(0, Math.floor(Math.log10(largest) / 3)));
  const digits = Math.max(0, Math.ceil(3 * power - Math.log10(step) - 1e-9));
  return `${(time / 1000 ** power).toFixed(digits)} ${["ns", "µs", "ms", "s"][power]}`;
}

function firstAbove(sorted, value) {
  let low = 0, high = sorted.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] > value) high = middle;
    else low = middle + 1;
  }
  return low;
}

function columns(triples) {
  const split = [0, 1, 2].map(() => new Float64Array(triples.length / 3));
  triples.forEach((value, i) => (split[i % 3][Math.floor(i / 3)] = value));
  return split;
}

function element(name, text) {
  return Object.assign(document.createElement(name), { textContent: text });
}

// Each device's heading, lanes and memory, from the top down.
function layOut(data) {
  const devices = new Map();
  const add = (device, row) => (devices.get(device) ?? devices.set(device, []).get(device)).push(row);
  for (const [device, name, depth, triples] of data.lanes) {
    const [starts, ends, labels] = columns(triples);
    for (let i = 0; i < starts.length; i++) ends[i] += starts[i] += i && starts[i - 1];
    const height = Math.min(LANE, ALL_LANES / data.lanes.length);
    add(device, { name: depth ? "" : name, height, starts, ends, labels, first: starts[0], last: ends.at(-1) });
  }
  for (const [device, triples] of data.memory) {
    const [times, used, pooled] = columns(triples);
    const held = used.map((bytes, i) => bytes + pooled[i]), most = held.reduce((a, b) => Math.max(a, b));
    add(device, { name: "memory", height: MEMORY, times, used, held, most, first: times[0], last: times.at(-1) });
  }
  const rows = [...devices].flatMap(([name, own]) => [{ name, height: HEADING, heading: true }, ...own]);
  rows.reduce((top, row) => (row.top = top) + row.height, AXIS);
  return rows;
}

class Timeline {
  constructor(canvas, data) {
    Object.assign(this, { canvas, data, pen: canvas.getContext("2d"), rows: layOut(data), picked: null });
    this.first = this.rows.reduce((time, row) => Math.min(time, row.first ?? time), 0);
    this.last = this.rows.reduce((time, row) => Math.max(time, row.last ?? time), Math.max(data.elapsed, CLOSEST));
    this.height = Math.ceil(this.rows.at(-1).top + this.rows.at(-1).height) + 10;
    canvas.style.height = `${this.height}px`;
    [this.from, this.length] = [this.first, this.last - this.first];
  }

  get width() { return Math.max(1, this.canvas.clientWidth - GUTTER - MARGIN); }
  timeAt(x) { return this.from + ((x - GUTTER) / this.width) * this.length; }

  show(from, length) {
    this.length = length;
    this.from = Math.max(this.first, Math.min(from, this.last - length));
    this.redraw();
  }

  fit() { this.show(this.first, this.last - this.first); }
  pan(pixels) { this.show(this.from + (pixels / this.width) * this.length, this.length); }

  zoom(factor, x = GUTTER + this.width / 2) {
    const length = Math.min(this.last - this.first, Math.max(CLOSEST, this.length / factor)), fixed = this.timeAt(x);
    this.show(fixed - ((fixed - this.from) * length) / this.length, length);
  }

  pick(line) {
    this.picked = line === null ? null : this.data.labels.map((label) => label[3].includes(line));
    this.redraw();
  }

  redraw() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      this.draw();
    });
  }

  draw() {
    const { canvas, pen } = this, style = getComputedStyle(canvas), colours = {};
    this.colour = (name) => (colours[name] ??= style.getPropertyValue(`--${name.replace(" ", "-")}`));
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = "middle";
    for (const row of this.rows) {
      pen.font = `${row.heading ? 600 : 400} 12px ${style.fontFamily}`;
      const middle = row.top + Math.min(row.height, LANE) / 2;
      if (row.height >= 12) this.write(row.name, row.heading ? "ink" : "faint", row.heading ? 16 : 26, middle, GUTTER - 32);
      if (row.times) this.write(`0 to ${size(row.most)}`, "faint", 26, middle + 17, GUTTER - 32);
    }
    pen.font = `11px ${style.fontFamily}`;
    pen.translate(GUTTER, 0);
    this.drawAxis();
    for (const row of this.rows) {
      if (row.starts) this.drawLane(row);
      if (row.times) this.drawMemory(row);
    }
    document.getElementById("range").textContent = `${duration(this.length)} shown`;
  }

  write(text, colour, x, y, room) {
    const width = this.pen.measureText(text).width;
    if (width > room) text = `${text.slice(0, Math.max(0, Math.floor((text.length * room) / width) - 2))}…`;
    this.pen.fillStyle = this.colour(colour);
    this.pen.fillText(text, x, y, room);
  }

  fill(colour, alpha, ...box) {
    Object.assign(this.pen, { fillStyle: this.colour(colour), globalAlpha: alpha });
    this.pen.fillRect(...box);
    this.pen.globalAlpha = 1;
  }

  drawAxis() {
    const { from, length, width } = this, least = (length * 100) / width, power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => power * factor >= least);
    for (let tick = Math.ceil(from / step); tick * step <= from + length; tick++) {
      const x = Math.round(((tick * step - from) / length) * width);
      this.fill("rule", 1, x, 8, 1, this.height - 16);
      if (x < width - 60) this.write(instant(tick * step, step, from + length), "faint", x + 5, 16, 92);
    }
  }

  // Spans too thin to draw are summed by pixel, which is paler the idler it is and has its longest span's colour.
  drawLane({ starts, ends, labels, top, height }) {
    const { from, width, picked } = this, scale = width / this.length, y = top + height / 12, tall = (height * 5) / 6;
    const busy = new Float32Array(width), longest = new Float32Array(width).fill(-1), shown = new Int32Array(width);
    const strength = (label) => (!picked || picked[label] ? 1 : 0.15);
    for (let i = firstAbove(ends, from - 1); i < starts.length && starts[i] <= from + this.length; i++) {
      const left = Math.max(0, (starts[i] - from) * scale), wide = Math.min(width, (ends[i] - from) * scale) - left;
      const label = labels[i];
      if (wide >= 2) {
        const [kind, name] = this.data.labels[label];
        this.fill(kind, strength(label), left, y, wide > 4 ? wide - 1 : wide, tall);
        if (wide > 44 && tall > 12) this.write(name, "on-span", left + 5, y + tall / 2 + 0.5, wide - 10);
      } else {
        const first = Math.min(width - 1, Math.floor(left)), weight = Math.max(0, wide) + (picked?.[label] ? 2 : 0);
        for (let x = first; x === first || x < left + wide; x++) {
          busy[x] += Math.min(left + wide, x + 1) - Math.max(left, x);
          if (weight > longest[x]) [longest[x], shown[x]] = [weight, label];
        }
      }
    }
    for (let x = 0; x < width; x++) {
      if (longest[x] < 0) continue;
      const alpha = strength(shown[x]) * Math.min(1, 0.4 + 0.6 * busy[x]);
      this.fill(this.data.labels[shown[x]][0], alpha, x, y, 1, tall);
    }
  }

  // Each pixel shows the most that was held during it, so that no peak is lost.
  drawMemory({ times, used, held, most, top, height }) {
    const { width } = this, step = this.length / width, scale = (height - 6) / (most || 1), bottom = top + height;
    let next = firstAbove(times, this.from);
    for (let x = 0; x < width; x++) {
      let inUse = used[next - 1] ?? 0, all = held[next - 1] ?? 0;
      for (; times[next] <= this.from + (x + 1) * step; next++) {
        inUse = Math.max(inUse, used[next]);
        all = Math.max(all, held[next]);
      }
      this.fill("memory pooled", 1, x, bottom, 1, -all * scale);
      this.fill("memory used", 1, x, bottom, 1, -inUse * scale);
    }
    this.fill("rule", 1, 0, bottom, width, 1);
  }

  // The tooltip's rows for a point.
  describe(x, y) {
    const row = this.rows.find(({ top, height }) => y >= top && y < top + height), time = this.timeAt(x);
    if (!row || row.heading || x < GUTTER || x > GUTTER + this.width) return [];
    const pixel = this.length / this.width, at = (when) => instant(when, pixel, this.from + this.length);
    if (row.times) {
      const i = firstAbove(row.times, time) - 1;
      if (i < 0) return [];
      const pooled = size(row.held[i] - row.used[i]);
      return [element("b", `${size(row.used[i])} used`), element("span", `${pooled} pooled, at ${at(time)}`)];
    }
    const distance = (i) => (i in row.starts ? Math.max(row.starts[i] - time, time - row.ends[i]) : Infinity);
    const after = firstAbove(row.ends, time), i = distance(after - 1) < distance(after) ? after - 1 : after;
    if (distance(i) > 3 * pixel) return [];
    const [kind, name, bytes, lines, shapes] = this.data.labels[row.labels[i]];
    const facts = [kind, duration(row.ends[i] - row.starts[i]), ...(bytes === null ? [] : [size(bytes)])];
    return [
      element("b", name),
      element("span", `${facts.join(", ")}, at ${at(row.starts[i])}`),
      ...(shapes.length ? [element("small", shapes.join(", "))] : []),
      ...lines.slice(0, 4).map((line) => element("code", this.data.lines[line].join("  "))),
      ...(lines.length > 4 ? [element("small", `and ${lines.length - 4} more`)] : []),
    ];
  }
}

function listen(timeline) {
  const { canvas } = timeline, tip = document.getElementById("tip");
  const on = (name, handler) => canvas.addEventListener(name, handler, { passive: false });
  let held = null;
  on("pointerdown", (event) => {
    held = event.clientX;
    canvas.setPointerCapture(event.pointerId);
  });
  on("lostpointercapture", () => (held = null));
  on("pointerleave", () => (tip.hidden = true));
  on("pointermove", (event) => {
    if (held !== null) {
      timeline.pan(held - event.clientX);
      held = event.clientX;
    }
    tip.replaceChildren(...(held === null ? timeline.describe(event.offsetX, event.offsetY) : []));
    tip.hidden = !tip.firstChild;
    const below = event.clientY + 16 + tip.offsetHeight < innerHeight;
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${below ? event.clientY + 16 : event.clientY - 10 - tip.offsetHeight}px`;
  });
  on("dblclick", (event) => timeline.zoom(event.shiftKey ? 1 / 4 : 4, event.offsetX));
  on("wheel", (event) => {
    const pixels = event.deltaMode ? 30 : 1;
    if (event.ctrlKey || event.metaKey) {
      timeline.zoom(2 ** Math.max(-1, Math.min(1, (-event.deltaY * pixels) / 60)), event.offsetX);
    } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) timeline.pan(event.deltaX * pixels);
    else return; // The page scrolls.
    tip.hidden = true;
    event.preventDefault();
  });
  const keys = {
    ArrowUp: () => timeline.zoom(2),
    ArrowDown: () => timeline.zoom(1 / 2),
    ArrowLeft: () => timeline.pan(-100),
    ArrowRight: () => timeline.pan(100),
    Home: () => timeline.fit(),
  };
  on("keydown", (event) => {
    if (!keys[event.key] || event.altKey || event.metaKey) return;
    keys[event.key]();
    event.preventDefault();
  });
  for (const [id, key] of [["zoom-in", "ArrowUp"], ["zoom-out", "ArrowDown"], ["fit", "Home"]]) {
    document.getElementById(id).onclick = keys[key];
  }
  const rows = document.querySelectorAll("[data-line]");
  for (const row of rows) {
    Object.assign(row, { tabIndex: 0, role: "button", ariaPressed: "false" });
    row.onkeydown = (event) => void (event.key === "Enter" && row.click());
    row.onclick = () => {
      const picked = row.ariaPressed === "true" ? null : row;
      for (const other of rows) other.ariaPressed = String(other === picked);
      timeline.pick(picked && Number(picked.dataset.line));
    };
  }
  new ResizeObserver(() => timeline.redraw()).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => timeline.redraw();
}

const canvas = document.querySelector("canvas");
if (canvas) {
  document.body.classList.add("live");
  const timeline = new Timeline(canvas, JSON.parse(document.getElementById("data").textContent));
  timeline.draw();
  listen(timeline);
}
