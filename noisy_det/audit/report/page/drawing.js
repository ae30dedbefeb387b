// Images with boxes, as SVG.

/** The halo keeps the outline visible on any background. */
function createBoxOutline(box, className) {
  const [x, y, x2, y2] = computeEnclosingBox([box]);
  const bounds = { x, y, width: Math.max(x2 - x, 0.5), height: Math.max(y2 - y, 0.5) };
  const halo = createSvgElement("rect", { ...bounds, class: "halo" });
  return createSvgElement("g", { class: `box ${className}` }, halo, createSvgElement("rect", bounds));
}

function createThumbnail(image) {
  const fileName = data.thumbnails[image.index];
  const [width, height] = image.size;
  const node = createSvgElement("image", {
    width,
    height,
    preserveAspectRatio: isDetection ? "none" : "xMidYMid meet",
  });
  if (fileName) node.setAttribute("href", `pictures/${fileName}`);
  node.addEventListener("error", () => {
    getElement("image-error").hidden = false;
    node.closest(".frame")?.classList.add("blank");
  });
  return node;
}

/**
 * Return the thumbnail of `image`, under those full-resolution tiles that intersect `viewBox`, and its ignored
 * regions.
 */
function createImageLayer(image, viewBox) {
  const tiles = (data.tiles[image.index] ?? []).filter(([, box]) => intersectsView(box, viewBox));
  const tileNodes = tiles.map(([fileName, [x, y, x2, y2]]) => {
    return createSvgElement("image", {
      x,
      y,
      width: x2 - x,
      height: y2 - y,
      preserveAspectRatio: "none",
      href: `pictures/${fileName}`,
      class: "image-tile",
    });
  });
  const regions = (image.ignoredRegions ?? []).map((box) => createBoxOutline(box, "ignored"));
  return createSvgElement("g", {}, createThumbnail(image), ...tileNodes, ...regions);
}

function createFrame(image, viewBox, overlays, onclick) {
  const attributes = { viewBox: viewBox.join(" "), role: "img", "aria-label": image.name };
  const svg = createSvgElement("svg", attributes, createImageLayer(image, viewBox), ...overlays);
  return Object.assign(createElement("div", data.thumbnails[image.index] ? "frame" : "frame blank", svg), { onclick });
}

/** Return the current state of each annotation and object of `image`, with the key of its card. */
function getImageStates(image) {
  const given = image.boxes.map((box, row) => ({
    key: `${image.index}:${row}`,
    exists: true,
    label: image.labels[row],
    box,
  }));
  const objectCards = image.cards.filter((card) => card.row === OBJECT_ROW);
  return [...given, ...objectCards].map(({ key, ...state }) => ({
    key,
    ...(cardsByKey.has(key) ? getState(cardsByKey.get(key)) : state),
  }));
}

/** `pixelSize` is the size of a screen pixel in image pixels. */
function createLabeledBox(box, text, className, pixelSize) {
  const [x1, y1, , y2] = box;
  const y = y1 > 16 * pixelSize ? y1 - 5 * pixelSize : y2 + 15 * pixelSize;
  const attributes = { x: x1, y, class: className, "font-size": 13 * pixelSize, "stroke-width": 3.5 * pixelSize };
  return [createBoxOutline(box, className), createSvgElement("text", attributes, text)];
}

function createClassExamples(label) {
  const crops = (data.examples[label] ?? []).map((fileName) => {
    const crop = Object.assign(createElement("img", ""), { src: `pictures/${fileName}`, alt: "", loading: "lazy" });
    return Object.assign(crop, { onerror: () => crop.remove() });
  });
  return setTitle(createElement("div", "examples", ...crops), label in classes ? `Typical of ${classes[label]}` : "");
}
