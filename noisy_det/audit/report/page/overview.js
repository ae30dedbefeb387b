// The statistics at the top of the page. Each one is a link to the cards behind it.
const MAX_CONFUSION_ROWS = 50;
const MAX_CLASS_ROWS = 100;

const sumValues = (object) => Object.values(object).reduce((sum, value) => sum + value, 0);

/** `segments` has a [kind, fraction of the bar's width] pair for each color. */
function createBarRow(title, segments, value, filterValues) {
  const segmentNodes = segments.map(([kind, fraction]) => {
    const node = setKindColor(createElement("i", ""), kind);
    node.style.width = `${100 * fraction}%`;
    return node;
  });
  const cells = [
    setTitle(createElement("span", "", title)),
    createElement("span", "bar", ...segmentNodes),
    createElement("span", "", value),
  ];
  return createButton("", () => showFiltered(filterValues), ...cells);
}

function addTile(kind, value, detail) {
  const cells = [
    createElement("span", "kind", kind),
    createElement("b", "", value),
    createElement("span", "muted", detail),
  ];
  getElement("tiles").append(
    setKindColor(
      createButton("tile", () => showFiltered({ kind }), ...cells),
      kind,
    ),
  );
  getElement("kind").add(new Option(kind, kind));
}

function renderTiles() {
  for (const [kind, rate] of Object.entries(summary.noise)) {
    const counts = `${formatNumber(summary.applied[kind])} corrected of ${formatNumber(summary.findings[kind])}`;
    const interval = summary.noise_intervals[kind]?.map(formatPercent).join(" to ");
    if (rate === null) addTile(kind, "unknown", counts);
    else if (interval) addTile(kind, formatPercent(rate), `${interval} · ${counts}`);
    else addTile(kind, `at least ${formatPercent(rate)}`, counts);
  }
  for (const [kind, count] of Object.entries(summary.image_faults))
    addTile(kind, formatNumber(count), "images, removed only by your decision");
}

/** Counts the likely findings, which are the cards that a click shows. */
function renderConfusions() {
  const likely = findings.filter(({ kind, confidence }) => kind === WRONG_CLASS && confidence >= LIKELY_CONFIDENCE);
  const groups = [...Map.groupBy(likely, ({ card, label }) => `${card.given.label} ${label}`).values()];
  groups.sort((first, second) => second.length - first.length);
  for (const group of groups.slice(0, MAX_CONFUSION_ROWS)) {
    const [{ card, label }] = group;
    const filterValues = { kind: WRONG_CLASS, class: card.given.label, proposed: label, confidence: LIKELY_CONFIDENCE };
    const title = `“${classes[card.given.label]}” is really ${classes[label]}`;
    getElement("confusions").append(
      createBarRow(title, [[WRONG_CLASS, group.length / groups[0].length]], formatNumber(group.length), filterValues),
    );
  }
  if (!groups.length)
    getElement("confusions").append(createElement("p", "muted", summary.judged ? "None found." : "Unknown."));
}

function renderClassNoise() {
  const rows = summary.classes
    .filter(({ name, noise }) => classes.includes(name) && Object.values(noise).some((rate) => rate !== null))
    .map(({ name, noise }) => ({
      name,
      noise,
      errorRate: 1 - Object.values(noise).reduce((product, rate) => product * (1 - rate), 1),
    }))
    .sort((first, second) => second.errorRate - first.errorRate);
  for (const { name, noise, errorRate } of rows.slice(0, MAX_CLASS_ROWS)) {
    const scale = errorRate / (sumValues(noise) || 1) / (rows[0].errorRate || 1);
    const segments = Object.entries(noise).map(([kind, rate]) => [kind, rate * scale]);
    getElement("class-noise").append(
      createBarRow(name, segments, formatPercent(errorRate), { class: classes.indexOf(name) }),
    );
  }
  if (!rows.length) getElement("class-noise").append(createElement("p", "muted", "Unknown."));
}

function renderScores({ metric, split, images: imageCount, overall, classes: classScores }) {
  const hasBaseline = overall.uncorrected !== null;
  const formatPoints = (fraction) => (100 * fraction).toFixed(1);
  const createRow = (tag, cells) => createElement("tr", "", ...cells.map((cell) => createElement(tag, "", cell)));
  const formatScore = ({ name, corrected, uncorrected, low, high }) => {
    const comparison = hasBaseline ? [formatPoints(uncorrected), formatPoints(corrected - uncorrected)] : [];
    return [name || "All", formatPoints(corrected), ...comparison, `${formatPoints(low)} to ${formatPoints(high)}`];
  };
  const header = createRow("th", ["", "Corrected", ...(hasBaseline ? ["Uncorrected", "Gain"] : []), "95% interval"]);
  const table = createElement(
    "table",
    "",
    header,
    ...[overall, ...classScores].map((score) => createRow("td", formatScore(score))),
  );
  const title = createElement("h2", "", `The model's ${metric} on ${formatCount(imageCount, "image")} of ${split}`);
  getElement("panels").append(
    Object.assign(createElement("section", "", title, createElement("div", "rows", table)), { id: "scores" }),
  );
}

/** Describe dataset/ as the last `clean` or `apply` left it. */
function formatHeadline() {
  const appliedCount = sumValues(summary.applied);
  const counts = { finding: summary.suggestions, habit: summary.habits.filter(({ undecided }) => undecided).length };
  const reviewCount = sumValues(counts);
  if (!summary.judged && !appliedCount && !reviewCount)
    return "No annotation could be judged, so nothing was corrected";
  const applied = appliedCount ? `${formatCount(appliedCount, "correction")} applied` : "No corrections applied";
  const parts = Object.entries(counts).flatMap(([noun, count]) => (count ? [formatCount(count, noun)] : []));
  return `${applied}; ${parts.join(" and ") || "no finding"} ${reviewCount > 1 ? "are" : "is"} worth reviewing`;
}

function renderOverview() {
  const notes = [
    formatCount(summary.annotations, "annotation"),
    formatCount(summary.images, "image"),
    `${classes.length} ${classes.length === 1 ? "class" : "classes"}`,
  ];
  if (summary.not_judged) notes.push(`${formatNumber(summary.not_judged)} not judged`);
  if (!summary.is_lower_bound)
    notes.push(`rates and 90% intervals from ${formatCount(summary.random_images, "random image")}`);
  for (const [kind, count] of Object.entries(summary.defects)) notes.push(`${kind}: ${formatNumber(count)}`);
  getElement("headline").textContent = formatHeadline();
  getElement("scope").textContent = notes.join(" · ");
  renderTiles();
  renderConfusions();
  renderClassNoise();
  if (summary.consensus) renderConsensus(summary.consensus);
  if (summary.validation) renderScores(summary.validation);
  const noticeTitle = createElement(
    "summary",
    "",
    `Decisions that dataset/ does not follow: ${formatNumber(data.notices.length)}`,
  );
  getElement("notices").append(noticeTitle, createElement("pre", "", data.notices.join("\n")));
  getElement("notices").hidden = !data.notices.length;
}
