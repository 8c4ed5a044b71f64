// Making elements. Strings only ever become text or the value of an attribute, and are never parsed.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {{clientX: number, clientY: number}} Point */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => void)>} Attributes */

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child[]} children */
function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== undefined) element.setAttribute(name, String(value));
  }
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @param {string} name A tag, and classes after dots. @param {Attributes} attributes @param {Child[]} children */
export function html(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  return furnish(document.createElement(tag), { class: classes.join(" ") || undefined, ...attributes }, children);
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes = {}, ...children) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** Replaces a section's content, and hides it if there is none. @param {string} id @param {Child[]} children */
export function fill(id, ...children) {
  const section = byId(id);
  section.replaceChildren();
  section.hidden = !furnish(section, {}, children).hasChildNodes();
}

/** A card's title, with what goes on its right. @param {string} title @param {string} remark @param {Child[]} more */
export function titled(title, remark, ...more) {
  return html("div.title", {}, html("h2", {}, title), html("span.muted", {}, remark), ...more);
}

/**
 * Buttons of which one is pressed.
 * @template T @param {string} label @param {[value: T, text: string, hint?: string][]} options
 * @param {T} chosen @param {(value: T) => void} choose
 */
export function choice(label, options, chosen, choose) {
  const buttons = options.map(([value, text, title]) => {
    const attributes = { title, "aria-pressed": value === chosen, "data-key": `${label} ${text}` };
    return html("button", { ...attributes, onclick: () => choose(value) }, text);
  });
  return html("div.choice", { role: "group", "aria-label": label }, ...buttons);
}

/** @param {string} colour */
export function swatch(colour) {
  return html("i.swatch", { style: `background:${colour}` });
}

/** @param {number} part @param {number} whole */
export function meter(part, whole) {
  const width = whole > 0 ? Math.min(100, (100 * Math.abs(part)) / whole) : 0;
  return html("span.meter", {}, width > 0 && html("i", { style: `width:${width}%` }));
}

/** Names beside values. @param {([name: Child, value: Child] | false)[]} pairs */
export function facts(pairs) {
  return html("dl", {}, ...pairs.flatMap((pair) => (pair ? [html("dt", {}, pair[0]), html("dd", {}, pair[1])] : [])));
}

/** Shows the tooltip beside the pointer. @param {Point} event @param {Child[]} children */
export function showTip(event, ...children) {
  fill("tip", ...children);
  const tip = byId("tip");
  const place = (/** @type {number} */ at, /** @type {number} */ size, /** @type {number} */ room) =>
    Math.max(4, at + size + 24 < room ? at + 14 : at - size - 14);
  const left = place(event.clientX, tip.offsetWidth, innerWidth);
  tip.style.translate = `${left}px ${place(event.clientY, tip.offsetHeight, innerHeight)}px`;
}

export function hideTip() {
  byId("tip").hidden = true;
}
