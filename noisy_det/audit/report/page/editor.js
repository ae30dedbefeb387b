// The whole image, with zoom, and with boxes to select, drag and draw. Each completed drag is a decision.
const EDITOR_VIEW = { minScale: 12, maxScale: 16, imageFraction: 0.25 };
const ZOOM_STEP = 1.5;
const DRAG_THRESHOLD = 3; // In screen pixels.
// The indices of the edges that a handle moves, and its cursor. The corners are last, so that they are on top.
const HANDLES = [
  [[0], "ew"],
  [[2], "ew"],
  [[1], "ns"],
  [[3], "ns"],
  [[0, 1], "nwse"],
  [[2, 3], "nwse"],
  [[2, 1], "nesw"],
  [[0, 3], "nesw"],
];
const canvas = getElement("canvas");
const editor = { card: null, viewBox: null, gesture: null, isDrawing: false, pressCount: 0 };

function openEditor(card) {
  const box = isDetection && card.given && getEditorState(card).box;
  const isNewImage = editor.card?.image !== card.image;
  if (isNewImage || (box && !intersectsView(box, editor.viewBox))) {
    editor.viewBox = box ? computeViewBox(card.image, [box], EDITOR_VIEW) : getFullView(card.image);
  }
  if (isNewImage)
    canvas.replaceChildren(createImageLayer(card.image, getFullView(card.image)), createSvgElement("g", {}));
  Object.assign(editor, { card, isDrawing: false });
  if (!getElement("editor").open) {
    editor.pressCount = 0;
    hideToast();
    getElement("editor").showModal();
  }
  renderEditor();
  getElement("editor").focus();
}

function closeEditor() {
  Object.assign(editor, { card: null, gesture: null, isDrawing: false });
  getElement("editor").close();
  hideToast();
  renderList();
}

/** Return the state whose box has the handles. It takes the proposed box only if that is likely and checked. */
function getEditorState(card) {
  const likelyMoves =
    getStatus(card) === "conflict"
      ? []
      : getDefaultFindings(card).filter((finding) => finding.field === "box" && isLikely(finding));
  return { ...applyFindings(getEditBase(card), likelyMoves), ...getInputAnswer(card) };
}

/** Controls that concern the whole image belong here, above the selected card. */
function renderEditor() {
  const { card } = editor;
  if (!card) return;
  const hadFocus = getElement("selection").contains(document.activeElement);
  getElement("editor-title").textContent = card.image.shortName ?? card.image.name;
  getElement("draw").hidden = !canAddObject(card.image) || isImageRemoved(card.image);
  renderCompletionButton(card.image);
  getElement("selection").replaceChildren(...(card.given ? [getAnnotationEntry(card).render()] : []));
  if (hadFocus) getElement("editor").focus();
  renderCanvas();
}

function renderCanvas() {
  const { card, gesture, isDrawing } = editor;
  canvas.setAttribute("viewBox", editor.viewBox.join(" "));
  getElement("draw").ariaPressed = canvas.classList.toggle("drawing", isDrawing);
  if (!isDetection) return;
  const pixelSize = 1 / canvas.getScreenCTM().a;
  const neighbors = getSelectableStates().filter(({ key }) => key !== card.key || isDrawing);
  const overlays = neighbors.flatMap(({ box, label, exists }) => {
    return createLabeledBox(
      box,
      exists ? classes[label] : `${classes[label]}?`,
      exists ? "neighbor" : "proposed",
      pixelSize,
    );
  });
  if (isDrawing && gesture?.box) overlays.push(createBoxOutline(gesture.box, "subject"));
  if (!isDrawing && card.given) overlays.push(...createSelectionOverlays(card, pixelSize));
  canvas.lastChild.replaceChildren(...overlays);
}

function createSelectionOverlays(card, pixelSize) {
  const state = getEditorState(card);
  const draft = getDraft(card);
  const box = editor.gesture?.box ?? state.box;
  const reviewers =
    getStatus(card) === "conflict"
      ? getReviewerAnswers(card).filter(({ answer }) => answer.box && answer.exists !== false)
      : [];
  const overlays = reviewers.flatMap(({ who, answer }) => createLabeledBox(answer.box, who, "proposed", pixelSize));
  if (draft.mask) overlays.push(...createMaskOverlays(card, getGivenState(card), "given"));
  overlays.push(...createMaskOverlays(card, draft, "subject"));
  if (!isSameBox(draft.box, state.box)) overlays.push(createBoxOutline(draft.box, "proposed"));
  if (card.row >= 0 && !isSameBox(box, card.given.box)) overlays.push(createBoxOutline(card.given.box, "given"));
  const text = state.exists ? classes[state.label] : draft.exists ? `${classes[draft.label]}?` : "no object";
  overlays.push(...createLabeledBox(box, text, state.exists || draft.exists ? "subject" : "given", pixelSize));
  if (canEditField(card, "box") && !isClosed(card))
    overlays.push(...HANDLES.map((handle) => createHandle(box, handle, pixelSize)));
  return overlays;
}

function getSelectableStates() {
  return getImageStates(editor.card.image).filter(
    ({ exists, key }) => exists || cardsByKey.get(key)?.findings.some(isUndecided),
  );
}

/** An edge's handle covers its whole length. */
function createHandle(box, [edgeIndices, cursor], pixelSize) {
  const isCorner = edgeIndices.length > 1;
  const radius = (isCorner ? 4 : 6) * pixelSize;
  const getSpan = (axis) => {
    const index = edgeIndices.find((edgeIndex) => edgeIndex % 2 === axis);
    return index === undefined
      ? [box[axis], Math.max(box[axis + 2] - box[axis], 0)]
      : [box[index] - radius, 2 * radius];
  };
  const [x, width] = getSpan(0);
  const [y, height] = getSpan(1);
  const node = createSvgElement("rect", { x, y, width, height, class: `handle ${isCorner ? "corner" : "edge"}` });
  node.style.cursor = `${cursor}-resize`;
  return Object.assign(node, { edgeIndices });
}

function getImagePoint({ clientX, clientY }) {
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(canvas.getScreenCTM().inverse());
  return [x, y];
}

/** Multiply the size of the view box by `factor`, within limits, and keep the image point `[x, y]` where it is. */
function zoomAtPoint(factor, [x, y]) {
  const [left, top, width, height] = editor.viewBox;
  const imageSide = Math.max(...editor.card.image.size);
  const side = Math.max(width, height);
  const scale = clamp(factor, Math.min(MIN_VIEW_SIZE / 2, imageSide / 200) / side, (1.5 * imageSide) / side);
  editor.viewBox = [x - (x - left) * scale, y - (y - top) * scale, width * scale, height * scale];
  renderCanvas();
}

/** Zoom with the selected box, if there is one, at the center of the view. */
function zoomAtSelection(factor) {
  const [left, top, width, height] = editor.viewBox;
  const hasSelection = isDetection && editor.card.given && !editor.isDrawing;
  const [x, y] = hasSelection ? getBoxCenter(getEditorState(editor.card).box) : [left + width / 2, top + height / 2];
  editor.viewBox = [x - width / 2, y - height / 2, width, height];
  zoomAtPoint(factor, [x, y]);
}

const zoomIn = () => zoomAtSelection(1 / ZOOM_STEP);
const zoomOut = () => zoomAtSelection(ZOOM_STEP);

function showWholeImage() {
  editor.viewBox = getFullView(editor.card.image);
  renderCanvas();
}

function toggleDrawing() {
  editor.isDrawing = !editor.isDrawing && !getElement("draw").hidden;
  renderCanvas();
}

/**
 * A drawn box takes the class of the selected one. With no selection, it is recorded once it has been given a class.
 */
function addObject(box) {
  const hasClass = !!editor.card.given || classes.length === 1;
  const label = editor.card.given ? getEditBase(editor.card).label : 0;
  const card = getObjectCard(editor.card.image, label, box);
  card.edits = { exists: true, label, box };
  openEditor(card);
  if (hasClass && !getInputError(card)) getAnnotationEntry(card).edit({});
  else showToast("Choose a class to add this box.");
}

/** Select the smallest box at `point`, or on a repeated click the next larger one. */
function selectBoxAt(point) {
  const hits = getSelectableStates().filter(({ box }) => containsPoint(box, point));
  hits.sort((first, second) => computeArea(first.box) - computeArea(second.box));
  const next = hits[(hits.findIndex(({ key }) => key === editor.card.key) + 1) % hits.length];
  if (next && isDetection) openEditor(getCard(next.key));
}

function startGesture(event) {
  if (event.button || editor.gesture) return;
  const origin = getImagePoint(event);
  const edgeIndices = editor.isDrawing ? [2, 3] : event.target.edgeIndices;
  const corner = origin.map((value, axis) => clamp(Math.round(100 * value) / 100, 0, editor.card.image.size[axis]));
  const startBox = editor.isDrawing ? [...corner, ...corner] : edgeIndices && getEditorState(editor.card).box;
  editor.gesture = { startEvent: event, origin, edgeIndices, startBox, box: null, hasMoved: false };
  editor.pressCount += 1;
  canvas.setPointerCapture(event.pointerId);
}

function updateGesture(event) {
  const { gesture } = editor;
  if (event.pointerId !== gesture?.startEvent.pointerId) return;
  gesture.hasMoved ||=
    Math.hypot(event.clientX - gesture.startEvent.clientX, event.clientY - gesture.startEvent.clientY) > DRAG_THRESHOLD;
  if (!gesture.hasMoved) return;
  const offset = getImagePoint(event).map((value, axis) => value - gesture.origin[axis]);
  if (gesture.edgeIndices) gesture.box = moveEdges(editor.card.image, gesture.startBox, gesture.edgeIndices, offset);
  else editor.viewBox = editor.viewBox.map((value, index) => value - (offset[index] ?? 0));
  renderCanvas();
}

function finishGesture(event) {
  if (event.pointerId !== editor.gesture?.startEvent.pointerId) return;
  const { box, startBox, origin, hasMoved } = editor.gesture;
  cancelGesture();
  if (!hasMoved && !editor.isDrawing) return selectBoxAt(origin);
  if (!box || Math.min(...getBoxSize(box)) < 1 || isSameBox(box, startBox)) return;
  const isNewObject = editor.isDrawing || editor.card.row === OBJECT_ROW;
  if (isNewObject && repeatsIgnoredRegion(editor.card.image, box))
    showToast("This box repeats a shape that cannot be edited, so it is not added.");
  else if (editor.isDrawing) addObject(box);
  else getAnnotationEntry(editor.card).edit({ exists: true, box, mask: null });
}

function cancelGesture() {
  editor.gesture = null;
  if (editor.card) renderCanvas();
}

function bindEditorEvents() {
  canvas.onpointerdown = startGesture;
  canvas.onpointermove = updateGesture;
  canvas.onpointerup = finishGesture;
  canvas.onpointercancel = cancelGesture;
  // The second half of a double click that opened the editor.
  canvas.onmousedown = ({ detail }) => {
    if (detail > editor.pressCount) cancelGesture();
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    zoomAtPoint(1.2 ** Math.sign(event.deltaY), getImagePoint(event));
  };
  getElement("zoom-in").onclick = zoomIn;
  getElement("zoom-out").onclick = zoomOut;
  getElement("whole-image").onclick = showWholeImage;
  getElement("draw").onclick = toggleDrawing;
  getElement("complete").onclick = toggleEditorCompletion;
  getElement("close").onclick = closeEditor;
  getElement("editor").oncancel = closeEditor;
  window.addEventListener("resize", () => editor.card && renderCanvas());
}
