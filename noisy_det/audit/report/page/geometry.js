// Boxes are [x1, y1, x2, y2] and view boxes are [x, y, width, height], both in image pixels.
const BOX_TOLERANCE = 0.015; // Boxes are stored to a hundredth of a pixel.
const MIN_VIEW_SIZE = 24;

const isSameBox = (first, second) => first.every((edge, index) => Math.abs(edge - second[index]) < BOX_TOLERANCE);
const getBoxSize = ([x1, y1, x2, y2]) => [x2 - x1, y2 - y1];
const getBoxCenter = ([x1, y1, x2, y2]) => [(x1 + x2) / 2, (y1 + y2) / 2];
const computeArea = ([x1, y1, x2, y2]) => Math.max(x2 - x1, 0) * Math.max(y2 - y1, 0);
const containsPoint = ([x1, y1, x2, y2], [x, y]) => x1 <= x && x <= x2 && y1 <= y && y <= y2;
const intersectsView = ([x1, y1, x2, y2], [x, y, width, height]) =>
  x2 > x && y2 > y && x1 < x + width && y1 < y + height;
const clamp = (value, minimum, maximum) => Math.max(minimum, Math.min(value, maximum));
const getFullView = (image) => [0, 0, ...image.size];

function computeIou(first, second) {
  if (isSameBox(first, second)) return 1;
  const intersection = computeArea(first.map((edge, index) => (index < 2 ? Math.max : Math.min)(edge, second[index])));
  return intersection / (computeArea(first) + computeArea(second) - intersection || 1);
}

function computeEnclosingBox(boxes) {
  const xs = boxes.flatMap(([x1, , x2]) => [x1, x2]);
  const ys = boxes.flatMap(([, y1, , y2]) => [y1, y2]);
  return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
}

/**
 * Return a view box around `boxes`, inside `image`. Its side is `imageFraction` of the image's longer side,
 * limited to between `minScale` and `maxScale` times the extent of the boxes, so that a tiny object stays visible.
 */
function computeViewBox(image, boxes, { minScale, maxScale, imageFraction }) {
  const enclosingBox = computeEnclosingBox(boxes);
  const extent = Math.max(...getBoxSize(enclosingBox));
  const side = Math.max(
    clamp(imageFraction * Math.max(...image.size), minScale * extent, maxScale * extent),
    MIN_VIEW_SIZE,
  );
  const size = image.size.map((limit) => Math.min(side, limit));
  const origin = getBoxCenter(enclosingBox).map((center, axis) =>
    clamp(center - size[axis] / 2, 0, image.size[axis] - size[axis]),
  );
  return [...origin, ...size];
}

/** Move the edges of `box` with the indices `edgeIndices` by `offset`, clip them to `image`, and sort the corners. */
function moveEdges(image, box, edgeIndices, offset) {
  const moveEdge = (edge, index) => Math.round(100 * clamp(edge + offset[index % 2], 0, image.size[index % 2])) / 100;
  return computeEnclosingBox([box.map((edge, index) => (edgeIndices.includes(index) ? moveEdge(edge, index) : edge))]);
}
