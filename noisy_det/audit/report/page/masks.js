// Masks as SVG paths. A given mask is COCO polygons or RLE, and a new one is [counts, width, height].

/** Decode COCO's compressed RLE: five bits a character, and each length relative to the one two positions earlier. */
function decodeRunLengths(counts) {
  if (Array.isArray(counts)) return counts;
  const lengths = [];
  for (const [group] of counts.matchAll(/[P-o]*[0-O]/g)) {
    const digits = [...group].map((character) => (character.charCodeAt(0) - 48) & 31);
    const value = digits.reduceRight((sum, digit) => 32 * sum + digit, digits.at(-1) & 16 ? -1 : 0);
    lengths.push(value + (lengths.length > 2 ? lengths.at(-2) : 0));
  }
  return lengths;
}

/** Return for each column the y coordinates at which its foreground runs start and end. */
function decodeColumns([counts, width, height]) {
  const columns = [];
  let start = 0;
  decodeRunLengths(counts).forEach((length, index) => {
    const end = Math.min(start + length, width * height);
    for (let x = Math.floor(start / height); index % 2 && x * height < end; x++) {
      (columns[x] ??= []).push(Math.max(start - x * height, 0), Math.min(end - x * height, height));
    }
    start = end;
  });
  return columns;
}

/** Return the paths of the area and the outline. Two columns have a border wherever exactly one is foreground. */
function traceRle(rle) {
  const columns = decodeColumns(rle);
  const traceRuns = (ends, traceRun) =>
    ends.map((y, index) => (index % 2 && ends[index - 1] < y ? traceRun(ends[index - 1], y) : "")).join("");
  const traceBorder = (x, ...ends) =>
    traceRuns(
      ends.sort((first, second) => first - second),
      (top, bottom) => `M${x} ${top}V${bottom}`,
    );
  const area = columns.map((ends, x) => traceRuns(ends, (top, bottom) => `M${x} ${top}h1V${bottom}h-1z`));
  const outline = columns.map((ends, x) => {
    const rightBorder = columns[x + 1] ? "" : traceBorder(x + 1, ...ends);
    return ends.map((y) => `M${x} ${y}h1`).join("") + traceBorder(x, ...ends, ...(columns[x - 1] ?? [])) + rightBorder;
  });
  return [area.join(""), outline.join("")];
}

function traceGivenMask(mask) {
  if (mask.counts) return traceRle([mask.counts, ...mask.size.toReversed()]);
  const path = mask.map((polygon) => `M${polygon.join(" ")}z`).join("");
  return [path, path];
}

/** A box that a reviewer has moved or drawn gets its mask from `noisy-det apply`. */
function needsGeneratedMask(card, state) {
  const proposedBoxes = card.findings.filter(({ kind }) => kind === LOOSE_BOX).map(({ box }) => box);
  const boxesWithMask = card.row >= 0 ? [card.given.box, ...proposedBoxes] : [];
  return data.hasSegmenter && state.exists && !state.mask && !boxesWithMask.some((box) => isSameBox(box, state.box));
}

/** Return a list of zero or one SVG groups. */
function createMaskOverlays(card, state, className) {
  const givenMask = card.image.masks?.[card.row];
  if (!state.exists || needsGeneratedMask(card, state) || !(state.mask || givenMask)) return [];
  const [area, outline] = state.mask ? traceRle(state.mask) : traceGivenMask(givenMask);
  const scale = state.mask ? card.image.size.map((side, axis) => side / state.mask[axis + 1]) : [1, 1];
  const paths = [createSvgElement("path", { d: area, class: "area" }), createSvgElement("path", { d: outline })];
  return [createSvgElement("g", { class: `mask ${className}`, transform: `scale(${scale.join(" ")})` }, ...paths)];
}
