// Keyboard shortcuts, and the guards that keep a key or a click from reaching a card that the reviewer did not choose.
const EDITOR_COMMANDS = {
  m: toggleEditorCompletion,
  n: toggleDrawing,
  w: showWholeImage,
  "+": zoomIn,
  "=": zoomIn,
  "-": zoomOut,
};

function getNavigationCommand(key) {
  const columnCount = editor.card ? 1 : getComputedStyle(getElement("cards")).gridTemplateColumns.split(" ").length;
  const step = { arrowright: 1, arrowleft: -1, arrowdown: columnCount, arrowup: -columnCount }[key];
  return step ? () => moveCursor(list.cursor + step) : editor.card && EDITOR_COMMANDS[key];
}

function getEntryCommand(key, entry) {
  const label = entry.card && /^[1-9]$/.test(key) ? getClassChoices(entry.card)[key - 1] : undefined;
  if (label !== undefined) return () => entry.setClass(label);
  return {
    a: () => entry.accept(),
    r: () => entry.reject(),
    d: () => entry.remove(),
    delete: () => entry.remove(),
    c: () => (editor.card ? getElement("selection") : findEntryNode(entry)).querySelector(".class-field")?.select(),
    e: () => openEditor(entry.cards[0]),
  }[key];
}

/** Return the highlighted entry, if any. */
function getTargetEntry() {
  if (!editor.card) return getCurrentEntry();
  return editor.card.given && !editor.isDrawing ? getAnnotationEntry(editor.card) : null;
}

function handleShortcut(event, key) {
  const navigate = getNavigationCommand(key);
  const entry = getTargetEntry();
  const command = navigate || (entry && getEntryCommand(key, entry));
  if (!command) return;
  event.preventDefault();
  const isVisible = editor.card || syncCursorWithViewport();
  // A key that finds its entry off screen only shows which entry the next key will act on.
  if (!isVisible) moveCursor(list.cursor);
  else if (navigate ? !(event.repeat && key === "m") : !event.repeat && entry === getTargetEntry()) command();
}

function handleKeyDown(event) {
  const key = event.key?.toLowerCase(); // Choosing from a datalist sends an event without a key.
  const hasModifier = event.ctrlKey || event.metaKey;
  isPointerInput = false;
  if (editor.gesture || (event.repeat && ["enter", " "].includes(key) && event.target.matches("button"))) {
    event.preventDefault();
    if (key === "escape") cancelGesture();
  } else if (event.target.matches("select, input:not([type=checkbox])")) {
    if (key === "escape" || (key === "enter" && event.target.matches("#reviewer, #search"))) event.target.blur();
  } else if (event.altKey || !key) {
    return;
  } else if (hasModifier ? key === "z" && !event.shiftKey : key === "u") {
    event.preventDefault(); // The browser's own undo would refill the last text field.
    if (!event.repeat) undoDecision();
  } else if (key === "s" && !hasModifier) {
    if (!event.repeat) getElement("reject-similar")?.click();
  } else if (!hasModifier) {
    handleShortcut(event, key);
  }
}

/** The first click of a double click changes what is under the pointer, so the second one is discarded. */
function discardRepeatedClick(event) {
  if (
    event.detail < 2 ||
    !event.target.closest(
      ".card :is(button, label), .habit button, #complete, #toast, #accept-all, #reject-all, #long-tail, #download",
    )
  )
    return;
  event.preventDefault();
  event.stopPropagation();
}

function selectEntryAtTarget({ target }) {
  const node = target.closest(".card");
  if (!node) return;
  list.cursor = list.entries.indexOf(node.entry);
  renderCursor();
}

function bindInputEvents() {
  document.addEventListener("keydown", handleKeyDown);
  document.addEventListener("pointerdown", () => (isPointerInput = true), true);
  for (const type of ["mousedown", "click"]) document.addEventListener(type, discardRepeatedClick, true);
  for (const type of ["focusin", "mousedown"]) getElement("cards").addEventListener(type, selectEntryAtTarget);
  // A clicked button gives up the focus, so that Space scrolls and does not press it again.
  document.addEventListener(
    "click",
    ({ detail, target }) => detail && target.closest("nav button, header button")?.blur(),
  );
  window.addEventListener("scroll", syncCursorWithViewport, { passive: true });
}
