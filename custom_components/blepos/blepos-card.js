/** A dashboard card that shows who is in which room, on the floor plan if the site has one. */

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const MAX_MAP_HEIGHT_PX = 520;
const LABELS_BY_STATE = new Map([
  ["elsewhere", "Elsewhere"],
  ["away", "Away"],
  ["unavailable", "Not known"],
]);

const STYLE = `
  :host { display: block; }
  .content { display: grid; gap: 12px; padding: 16px; }
  h3 { margin: 0; font-size: 14px; font-weight: 500; color: var(--secondary-text-color); }
  p { margin: 0; color: var(--secondary-text-color); }
  .map { position: relative; width: 100%; margin: 0 auto; }
  svg { display: block; width: 100%; overflow: visible; }
  polygon {
    fill: var(--secondary-text-color); fill-opacity: 0.06; stroke: var(--secondary-text-color);
    stroke-opacity: 0.5; vector-effect: non-scaling-stroke;
  }
  polygon.occupied { fill: var(--primary-color); fill-opacity: 0.22; }
  .zone { display: flex; flex-wrap: wrap; align-content: start; gap: 4px; }
  .name { width: 100%; font-size: 13px; overflow-wrap: anywhere; }
  .map .zone {
    position: absolute; transform: translate(-50%, -50%); justify-content: center;
    width: max-content; text-align: center;
  }
  .map.has-plan .name {
    width: auto; padding: 0 5px; border-radius: 4px; background: var(--card-background-color);
  }
  .occupants { display: flex; flex-wrap: wrap; justify-content: inherit; gap: 4px; width: 100%; }
  .tiles { display: grid; grid-template-columns: repeat(auto-fill, minmax(120px, 1fr)); gap: 8px; }
  .tiles .zone {
    min-height: 48px; padding: 8px; border: 1px solid var(--divider-color); border-radius: 10px;
  }
  .tiles .occupied { background: color-mix(in srgb, var(--primary-color) 14%, transparent); }
  button {
    max-width: 100%; padding: 3px 10px; border: 1px solid var(--divider-color); border-radius: 14px;
    background: var(--card-background-color); color: var(--primary-text-color); font: inherit;
    font-size: 13px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; cursor: pointer;
  }
  button.person {
    border-color: transparent; background: var(--primary-color); color: var(--text-primary-color);
  }
`;

/** Returns an HTML element with `properties` and `children`. Strings become text nodes. */
function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Returns an SVG element with `attributes`. */
function createSvgElement(tagName, attributes) {
  const element = document.createElementNS(SVG_NAMESPACE, tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** Returns the bounding box of `points`, as [x, y, width, height]. */
function computeBoundingBox(points) {
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  const [x, y] = [Math.min(...xs), Math.min(...ys)];
  return [x, y, Math.max(...xs) - x || 1, Math.max(...ys) - y || 1];
}

/**
 * Returns the centre and width of the longest horizontal chord at the mid-height of `polygon`.
 * Unlike the centroid, that point is inside a concave polygon too.
 */
function findLabelPosition(polygon) {
  const [left, top, boxWidth, boxHeight] = computeBoundingBox(polygon);
  const y = top + boxHeight / 2;
  const crossings = polygon
    .flatMap(([x0, y0], index) => {
      const [x1, y1] = polygon.at(index - 1);
      return y0 < y === y1 < y ? [] : [x0 + ((x1 - x0) * (y - y0)) / (y1 - y0)];
    })
    .sort((a, b) => a - b);
  let position = { x: left + boxWidth / 2, y, width: 0 };
  for (let index = 0; index < crossings.length; index += 2) {
    const width = crossings[index + 1] - crossings[index];
    if (width > position.width) position = { x: crossings[index] + width / 2, y, width };
  }
  return position;
}

class BleposCard extends HTMLElement {
  #config = {};
  #hass;
  #layout;
  #message = "Waiting for blepos…";
  #renderedStates;
  #subscription;

  constructor() {
    super();
    this.attachShadow({ mode: "open" });
  }

  static getConfigForm() {
    const labels = {
      title: "Title",
      floor: "Show only this floor",
      people_only: "Hide pets and things",
      prefix: "Topic prefix, if you run several sites",
    };
    return {
      schema: Object.keys(labels).map((name) => ({
        name,
        selector: name === "people_only" ? { boolean: {} } : { text: {} },
      })),
      computeLabel: ({ name }) => labels[name],
    };
  }

  setConfig(config) {
    this.#unsubscribeFromLayout();
    this.#config = config;
    this.#subscribeToLayout();
    this.#renderCard();
  }

  set hass(hass) {
    this.#hass = hass;
    this.#subscribeToLayout();
    if (this.#serializeStates() !== this.#renderedStates) this.#renderCard();
  }

  getCardSize() {
    return 6;
  }

  connectedCallback() {
    this.#subscribeToLayout();
  }

  disconnectedCallback() {
    this.#unsubscribeFromLayout();
  }

  #subscribeToLayout() {
    // After a restart, the websocket reconnects before the integration has registered its command.
    if (!this.#hass?.connected || !this.#hass.config.components.includes("blepos")) {
      this.#unsubscribeFromLayout();
    } else if (this.isConnected && !this.#subscription) {
      const handleLayout = (layout) => {
        this.#layout = layout;
        this.#renderCard();
      };
      const request = { type: "blepos/subscribe_layout", prefix: this.#config.prefix || undefined };
      this.#subscription = this.#hass.connection
        .subscribeMessage(handleLayout, request, { resubscribe: false })
        .catch((error) => {
          this.#message = `The blepos integration returned an error: ${error.message}`;
          this.#renderCard();
        });
    }
  }

  #unsubscribeFromLayout() {
    // A closed connection has already ended the subscription.
    if (this.#hass?.connected) this.#subscription?.then((unsubscribe) => unsubscribe?.()).catch(() => {});
    this.#subscription = undefined;
  }

  /** Returns the state of the Room entity of `occupant`, or "unavailable" if it has none. */
  #getZoneName(occupant) {
    const state = this.#hass?.states[occupant.entity_id]?.state ?? "unknown";
    return state === "unknown" ? "unavailable" : state;
  }

  #serializeStates() {
    return JSON.stringify(this.#layout?.occupants.map((occupant) => this.#getZoneName(occupant)));
  }

  #renderCard() {
    this.#renderedStates = this.#serializeStates();
    const sections = this.#layout ? this.#renderSections() : [createElement("p", {}, this.#message)];
    const content = createElement("div", { className: "content" }, ...sections);
    const card = createElement("ha-card", { header: this.#config.title }, content);
    this.shadowRoot.replaceChildren(createElement("style", {}, STYLE), card);
  }

  /** Returns the elements of each floor, then tiles for the occupants who are in no zone. */
  #renderSections() {
    const { floor: selectedFloor, people_only: peopleOnly } = this.#config;
    const occupants = this.#layout.occupants.filter((occupant) => occupant.is_person || !peopleOnly);
    const occupantsByZone = Map.groupBy(occupants, (occupant) => this.#getZoneName(occupant));
    const floors = this.#layout.floors.filter(({ name }) => !selectedFloor || name === String(selectedFloor));
    if (!floors.length) {
      const text = selectedFloor ? `There is no floor named ${selectedFloor}.` : "blepos has no rooms yet.";
      return [createElement("p", {}, text)];
    }
    const renderTiles = (names) => {
      const tiles = names.map((name) => this.#renderZone(name, occupantsByZone.get(name)));
      return tiles.length ? [createElement("div", { className: "tiles" }, ...tiles)] : [];
    };
    const floorSections = floors.flatMap((floor) => [
      ...(floors.length > 1 && floor.name ? [createElement("h3", {}, floor.name)] : []),
      ...this.#renderMap(floor, occupantsByZone),
      ...renderTiles(floor.zones.filter((zone) => !zone.polygon).map((zone) => zone.name)),
    ]);
    const otherStates = [...LABELS_BY_STATE.keys()].filter((state) => occupantsByZone.has(state));
    return [...floorSections, ...renderTiles(selectedFloor ? [] : otherStates)];
  }

  /** Returns an array with the map of `floor`, which is empty if it has no plan and no polygon. */
  #renderMap({ plan, zones }, occupantsByZone) {
    // The site's y axis points up, and SVG's points down.
    const outlines = zones
      .filter((zone) => zone.polygon)
      .map(({ name, polygon }) => ({ name, points: polygon.map(([x, y]) => [x, -y]) }));
    if (!plan && !outlines.length) return [];
    const svg = createSvgElement("svg", { "aria-hidden": true });
    const vertices = outlines.flatMap((outline) => outline.points);
    if (plan) {
      const [x, top, width, height] = plan.box;
      svg.append(createSvgElement("image", { href: plan.image, x, y: -top, width, height }));
      vertices.push([x, -top], [x + width, height - top]);
    }
    const [left, top, width, height] = computeBoundingBox(vertices);
    svg.setAttribute("viewBox", [left, top, width, height].join(" "));
    const map = createElement("div", { className: plan ? "map has-plan" : "map" }, svg);
    map.style.maxWidth = `${(MAX_MAP_HEIGHT_PX * width) / height}px`;
    for (const { name, points } of outlines) {
      const className = occupantsByZone.has(name) ? "occupied" : "";
      svg.append(createSvgElement("polygon", { points: points.join(" "), class: className }));
      const position = findLabelPosition(points);
      const label = this.#renderZone(name, occupantsByZone.get(name));
      label.style.left = `${(100 * (position.x - left)) / width}%`;
      label.style.top = `${(100 * (position.y - top)) / height}%`;
      label.style.maxWidth = `max(72px, ${(100 * position.width) / width}%)`;
      map.append(label);
    }
    return [map];
  }

  /** Returns the label of the zone `name`, with a button for each of `occupants`. */
  #renderZone(name, occupants = []) {
    const buttons = occupants.map(({ name: occupantName, is_person: isPerson, entity_id: entityId }) => {
      const options = { detail: { entityId }, bubbles: true, composed: true };
      const onclick = () => this.dispatchEvent(new CustomEvent("hass-more-info", options));
      const properties = { className: isPerson ? "person" : "", disabled: !entityId, onclick };
      return createElement("button", properties, occupantName);
    });
    const label = LABELS_BY_STATE.get(name) ?? name;
    const className = occupants.length && !LABELS_BY_STATE.has(name) ? "zone occupied" : "zone";
    return createElement(
      "div",
      { className, role: "group", ariaLabel: label },
      createElement("span", { className: "name" }, label),
      createElement("div", { className: "occupants" }, ...buttons),
    );
  }
}

// The frontend replaces the custom element registry while it loads, which drops earlier definitions.
await customElements.whenDefined("home-assistant");
if (!customElements.get("blepos-card")) {
  customElements.define("blepos-card", BleposCard);
  (window.customCards ??= []).push({
    type: "blepos-card",
    name: "blepos rooms",
    description: "Who is in which room, on the floor plan if there is one.",
    preview: true,
  });
}
