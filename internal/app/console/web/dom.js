/**
 * Returns the element that a selector finds, which must be there and of the given kind.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} kind
 * @returns {T}
 */
export function find(selector, kind) {
  const element = document.querySelector(selector);
  if (!(element instanceof kind)) throw new Error(`the page has no ${selector}`);
  return element;
}

/** @typedef {{createPolicy(name: string, rules: {createHTML(html: string): string}): {createHTML(html: string): string}}} TrustedTypes */

// This is the only way from text to elements that the content security policy leaves.
const views = /** @type {{trustedTypes?: TrustedTypes}} */ (window).trustedTypes?.createPolicy("views", { createHTML: (html) => html });

/**
 * Parses what the console's server has rendered.
 * @param {string} html
 */
export function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = views?.createHTML(html) ?? html;
  return template.content;
}
