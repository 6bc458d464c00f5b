"use strict";
// Text from the data reaches the page only through text nodes.
const PAGE_SIZE = 100;
const COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a", "#a6b000", "#333333"];
const PATH_COLOR = "#7d8799";
const MAX_ELLIPSE_COUNT = 1500;
const MAX_PIXELS_PER_METER = 200;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createSwatch(color) {
  const swatch = createElement("span", { className: "plan-swatch" });
  swatch.style.background = color;
  return swatch;
}

/** The canvas with its pan and zoom. `onSelect` receives the object nearest to a click. */
class PlanView {
  objects = [];
  selected = null;
  showsEllipses = true;
  center = { x: 0, y: 0 };
  pixelsPerMeter = 1;
  isDrawPending = false;

  constructor(canvas, scaleBar, path, onSelect) {
    Object.assign(this, { canvas, scaleBar, path, onSelect });
    let dragDistance = 0;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      dragDistance = 0;
    };
    canvas.onpointermove = (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) return;
      dragDistance += Math.hypot(event.movementX, event.movementY);
      this.panBy(-event.movementX, -event.movementY);
    };
    canvas.onclick = (event) => {
      if (dragDistance < 5) this.selectNearest(event.offsetX, event.offsetY);
    };
    canvas.onwheel = (event) => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
      this.zoomBy(Math.exp(-pixels / 400), event.offsetX - this.width / 2, event.offsetY - this.height / 2);
    };
    canvas.onkeydown = (event) => {
      const step = { ArrowLeft: [-60, 0], ArrowRight: [60, 0], ArrowUp: [0, -60], ArrowDown: [0, 60] }[event.key];
      const factor = { "+": 2, "=": 2, "-": 0.5 }[event.key];
      if (step) this.panBy(...step);
      if (factor) this.zoomBy(factor);
      if (step || factor) event.preventDefault();
    };
    this.measureCanvas();
    new ResizeObserver(() => this.measureCanvas()).observe(canvas);
  }

  measureCanvas() {
    this.width = this.canvas.clientWidth;
    this.height = this.canvas.clientHeight;
    this.requestDraw();
  }

  projectPoint(x, y) {
    const scale = this.pixelsPerMeter;
    return [this.width / 2 + (x - this.center.x) * scale, this.height / 2 - (y - this.center.y) * scale];
  }

  isInView(object) {
    const [x, y] = this.projectPoint(object.x, object.y);
    return x >= 0 && y >= 0 && x <= this.width && y <= this.height;
  }

  fitContent() {
    let [west, east, south, north] = [Infinity, -Infinity, Infinity, -Infinity];
    for (const [x, y] of this.path.concat(this.objects.map((object) => [object.x, object.y]))) {
      [west, east, south, north] = [Math.min(west, x), Math.max(east, x), Math.min(south, y), Math.max(north, y)];
    }
    if (west > east) return;
    this.center = { x: (west + east) / 2, y: (south + north) / 2 };
    this.pixelsPerMeter = 0.88 * Math.min(this.width / (east - west + 20), this.height / (north - south + 20));
    this.requestDraw();
  }

  panBy(right, down) {
    this.center = { x: this.center.x + right / this.pixelsPerMeter, y: this.center.y - down / this.pixelsPerMeter };
    this.requestDraw();
  }

  /** The point that is `right` and `down` pixels from the center stays fixed. */
  zoomBy(factor, right = 0, down = 0) {
    this.panBy(right, down);
    this.pixelsPerMeter = Math.min(Math.max(this.pixelsPerMeter * factor, 1e-4), MAX_PIXELS_PER_METER);
    this.panBy(-right, -down);
  }

  selectNearest(clickX, clickY) {
    let [nearest, minDistance] = [null, 14];
    for (const object of this.objects) {
      const [x, y] = this.projectPoint(object.x, object.y);
      const distance = Math.hypot(x - clickX, y - clickY);
      if (distance < minDistance) [nearest, minDistance] = [object, distance];
    }
    this.onSelect(nearest);
  }

  requestDraw() {
    if (this.isDrawPending) return;
    this.isDrawPending = true;
    requestAnimationFrame(() => this.drawPlan());
  }

  drawPlan() {
    this.isDrawPending = false;
    this.canvas.width = this.width * devicePixelRatio;
    this.canvas.height = this.height * devicePixelRatio;
    const context = this.canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    this.drawPath(context);
    // The highest scores are drawn last, on top.
    const visible = this.objects.filter((object) => this.isInView(object)).reverse();
    if (this.showsEllipses && visible.length <= MAX_ELLIPSE_COUNT) {
      for (const object of visible) this.drawEllipse(context, object, 0.06);
    }
    const radius = visible.length > MAX_ELLIPSE_COUNT ? 2 : 4.5;
    for (const object of visible) {
      context.fillStyle = object.color;
      context.beginPath();
      context.arc(...this.projectPoint(object.x, object.y), radius, 0, 2 * Math.PI);
      context.fill();
    }
    if (this.selected) {
      this.drawEllipse(context, this.selected, 0.2);
      Object.assign(context, { strokeStyle: "#000", lineWidth: 2 });
      context.beginPath();
      context.arc(...this.projectPoint(this.selected.x, this.selected.y), 8, 0, 2 * Math.PI);
      context.stroke();
    }
    this.updateScaleBar();
  }

  drawPath(context) {
    if (!this.path.length) return;
    Object.assign(context, { strokeStyle: PATH_COLOR, fillStyle: PATH_COLOR, lineWidth: 1.5, lineJoin: "round", font: "13px sans-serif" });
    context.beginPath();
    for (const point of this.path) context.lineTo(...this.projectPoint(...point));
    context.stroke();
    const [x, y] = this.projectPoint(...this.path[0]);
    context.fillRect(x - 4, y - 4, 8, 8);
    context.fillText("Start", x + 8, y + 14);
  }

  drawEllipse(context, object, opacity) {
    const [major, minor, angle] = object.ellipse;
    const scale = this.pixelsPerMeter;
    context.beginPath();
    context.ellipse(...this.projectPoint(object.x, object.y), major * scale, minor * scale, -angle, 0, 2 * Math.PI);
    Object.assign(context, { fillStyle: object.color, strokeStyle: object.color, lineWidth: 1, globalAlpha: opacity });
    context.fill();
    context.globalAlpha = 0.45;
    context.stroke();
    context.globalAlpha = 1;
  }

  updateScaleBar() {
    const maxMeters = 160 / this.pixelsPerMeter;
    const unit = 10 ** Math.floor(Math.log10(maxMeters));
    const meters = unit * ([5, 2].find((step) => step * unit <= maxMeters) ?? 1);
    this.scaleBar.style.width = `${meters * this.pixelsPerMeter}px`;
    this.scaleBar.textContent = meters < 1000 ? `${meters} m` : `${meters / 1000} km`;
  }
}

function createCard(object, hasSeveralRuns) {
  const sightings = `${object.sightings} sighting${object.sightings === 1 ? "" : "s"}`;
  const id = hasSeveralRuns ? `run ${object.run}, id ${object.id}` : `id ${object.id}`;
  return createElement(
    "li",
    { tabIndex: 0 },
    createElement("img", { alt: object.label, src: `data:image/jpeg;base64,${object.crop}` }),
    createElement(
      "div",
      {},
      createSwatch(object.color),
      createElement("b", {}, object.label),
      ` ${id}${object.is_moving ? ", moving" : ""}`,
      createElement("div", {}, `score ${object.score.toFixed(2)}, ${sightings}`),
      createElement("small", {}, `${object.latitude.toFixed(6)}, ${object.longitude.toFixed(6)}`),
      createElement("small", {}, `within ${object.ellipse[0].toFixed(1)} m (95%)`),
      createElement("small", {}, typeof object.frame === "number" ? `frame ${object.frame}` : object.frame),
    ),
  );
}

function initializePlan(section) {
  const findElement = (selector) => section.querySelector(selector);
  const findControl = (name) => findElement(`[name=${name}]`);
  const { path, objects } = JSON.parse(findElement("script").textContent);
  const hasSeveralRuns = objects.some((object) => object.run !== objects[0].run);
  const list = findElement("ol");
  const view = new PlanView(findElement("canvas"), findElement(".plan-scale"), path, selectObject);
  let pageIndex = 0;

  const counts = new Map();
  for (const { label } of objects) counts.set(label, (counts.get(label) ?? 0) + 1);
  const labels = [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a));
  const colors = new Map(labels.map((label, index) => [label, COLORS[index % COLORS.length]]));
  for (const object of objects) object.color = colors.get(object.label);
  for (const label of labels) {
    findControl("class").append(new Option(`${label} (${counts.get(label)})`, label));
    findElement(".plan-legend").append(createElement("div", {}, createSwatch(colors.get(label)), label));
  }

  function showPage(index) {
    const start = (pageIndex = index) * PAGE_SIZE;
    const page = view.objects.slice(start, start + PAGE_SIZE);
    list.replaceChildren();
    for (const object of page) {
      const card = list.appendChild(createCard(object, hasSeveralRuns));
      card.onclick = card.onfocus = () => selectObject(object);
    }
    list.scrollTop = 0;
    findElement("nav").hidden = view.objects.length <= PAGE_SIZE;
    findElement(".plan-page").textContent = `${start + 1} to ${start + page.length}`;
    findControl("previous").disabled = index === 0;
    findControl("next").disabled = start + PAGE_SIZE >= view.objects.length;
  }

  function selectObject(object) {
    view.selected = object;
    view.requestDraw();
    findElement("[aria-current]")?.removeAttribute("aria-current");
    if (!object) return;
    const index = view.objects.indexOf(object);
    if (Math.floor(index / PAGE_SIZE) !== pageIndex) showPage(Math.floor(index / PAGE_SIZE));
    const card = list.children[index % PAGE_SIZE];
    card.setAttribute("aria-current", "true");
    card.scrollIntoView({ block: "nearest" });
    if (!view.isInView(object)) view.center = { x: object.x, y: object.y };
  }

  function applyFilters() {
    const label = labels[findControl("class").selectedIndex - 1];
    const minScore = findControl("score").valueAsNumber;
    view.objects = objects.filter((object) => object.score >= minScore && object.label === (label ?? object.label));
    view.showsEllipses = findControl("uncertainty").checked;
    findElement(".plan-score").textContent = minScore.toFixed(2);
    findElement(".plan-count").textContent = `${view.objects.length} of ${objects.length} objects`;
    showPage(0);
    selectObject(view.objects.includes(view.selected) ? view.selected : null);
  }

  findElement(".plan-filters").oninput = findElement(".plan-filters").onchange = applyFilters;
  findControl("previous").onclick = () => showPage(pageIndex - 1);
  findControl("next").onclick = () => showPage(pageIndex + 1);
  findControl("zoom-in").onclick = () => view.zoomBy(2);
  findControl("zoom-out").onclick = () => view.zoomBy(0.5);
  findControl("fit").onclick = () => view.fitContent();
  applyFilters();
  view.fitContent();
  view.drawPlan();
}

document.querySelectorAll(".plan").forEach(initializePlan);
