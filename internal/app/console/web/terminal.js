// Shows the screen that the server emulates, only ever as text nodes, and sends it keys.
import { find } from "./dom.js";

/** @typedef {{text: string, color?: string, background?: string, class?: string}} Run */
/** @typedef {{count: number, lines?: Record<string, Run[]>, ended?: string}} Frame */

let session = new AbortController();

export function closeTerminal() {
  session.abort();
}

/** @param {Run} run */
function render(run) {
  const span = document.createElement("span");
  span.textContent = run.text;
  span.className = run.class ?? "";
  span.style.color = run.color ?? "";
  span.style.backgroundColor = run.background ?? "";
  return span;
}

/**
 * @param {HTMLElement} screen
 * @param {Frame} frame
 */
function draw(screen, frame) {
  const isAtEnd = screen.scrollHeight - screen.scrollTop - screen.clientHeight < 20;
  while (screen.children.length > frame.count) screen.lastChild?.remove();
  while (screen.children.length < frame.count) screen.append(document.createElement("div"));
  for (const [i, runs] of Object.entries(frame.lines ?? {})) screen.children[Number(i)].replaceChildren(...runs.map(render));
  if (isAtEnd) screen.scrollTop = screen.scrollHeight;
}

/** @param {HTMLElement} screen */
function sizeOf(screen) {
  const probe = screen.appendChild(render({ text: "x".repeat(100) }));
  const width = probe.getBoundingClientRect().width / 100;
  probe.remove();
  return { cols: Math.floor(screen.clientWidth / width), rows: Math.floor(screen.clientHeight / parseFloat(getComputedStyle(screen).lineHeight)) };
}

/**
 * Reports whether a key is the terminal's. The browser keeps text, which arrives as input, and
 * the keys that copy, paste and leave.
 * @param {KeyboardEvent} event
 */
function isForTerminal(event) {
  const { key, ctrlKey, altKey, shiftKey } = event;
  if (event.isComposing || event.metaKey || event.getModifierState("AltGraph") || (shiftKey && (key === "Tab" || key === "Insert" || ctrlKey))) return false;
  if (key.length === 1) return ctrlKey ? key !== "v" : altKey && /[a-z.]/.test(key);
  return !["Unidentified", "Dead", "Process"].includes(key);
}

/** @param {string} secret */
export function openTerminal(secret) {
  closeTerminal();
  const { signal } = (session = new AbortController());
  const section = find("#terminal", HTMLElement);
  const screen = find(".terminal pre", HTMLElement);
  const input = find(".terminal textarea", HTMLTextAreaElement);
  const status = find("#terminal output", HTMLElement);
  const query = new URLSearchParams({ ref: section.dataset.ref ?? "" });
  const socket = new WebSocket(`${location.origin.replace("http", "ws")}/terminal?${query}`, ["paddock-terminal", secret]);
  const resizes = new ResizeObserver(() => send(sizeOf(screen)));
  let ending = "the connection has closed";

  /** @param {object} message */
  function send(message) {
    if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify(message));
    screen.scrollTop = screen.scrollHeight;
  }
  function sendText() {
    send({ text: input.value });
    input.value = "";
  }

  screen.replaceChildren();
  status.textContent = "Shift+Tab leaves the terminal.";
  signal.addEventListener("abort", () => {
    resizes.disconnect();
    socket.close();
  });
  socket.addEventListener("open", () => {
    send(sizeOf(screen));
    resizes.observe(screen);
    input.focus();
  }, { signal });
  socket.addEventListener("message", (event) => {
    const frame = /** @type {Frame} */ (JSON.parse(event.data));
    if (frame.ended) ending = frame.ended;
    else draw(screen, frame);
  }, { signal });
  socket.addEventListener("close", () => (status.textContent = `Ended: ${ending}.`), { signal });

  input.addEventListener("keydown", (event) => {
    if (!isForTerminal(event)) return;
    event.preventDefault();
    send({ key: event.key, ctrl: event.ctrlKey, alt: event.altKey, shift: event.shiftKey });
  }, { signal });
  input.addEventListener("input", (event) => {
    if (!(event instanceof InputEvent && event.isComposing)) sendText();
  }, { signal });
  input.addEventListener("compositionend", sendText, { signal });
  input.addEventListener("paste", (event) => {
    event.preventDefault();
    send({ paste: event.clipboardData?.getData("text") });
  }, { signal });
  section.addEventListener("click", ({ target }) => {
    if (target instanceof HTMLElement && target.dataset.key) send({ key: target.dataset.key, ctrl: "ctrl" in target.dataset });
    if (getSelection()?.isCollapsed) input.focus({ preventScroll: true });
  }, { signal });
}
