// The chart of error rates by the field of `--group-by`, and the filter on that field.
const MAX_GROUP_ROWS = 200;

/** `maxRate` is the rate at the right end of the bar. */
function createGroupRow(record, maxRate) {
  const { group, annotations, noise, error_rate: rate, error_rate_low: low, error_rate_high: high } = record;
  const segments = Object.entries(noise).flatMap(([kind, kindRate]) => (kindRate ? [[kind, kindRate / maxRate]] : []));
  const row = createBarRow(group, segments, rate === null ? "–" : formatPercent(rate), { field: group });
  row.lastChild.className = "number";
  if (rate !== null) {
    const interval = createElement("span", "interval");
    interval.style.left = `${(100 * low) / maxRate}%`;
    interval.style.width = `${(100 * (high - low)) / maxRate}%`;
    row.querySelector(".bar").append(interval);
  }
  row.append(
    createElement("span", "muted number", rate === null ? "not judged" : [low, high].map(formatPercent).join(" to ")),
    createElement("span", "muted number", formatCount(annotations, "annotation")),
  );
  return row;
}

function renderGroups() {
  const { group_by: field, groups } = summary;
  const charted = groups.slice(0, MAX_GROUP_ROWS);
  const maxRate = Math.max(...charted.map((record) => record.error_rate_high)) || 1;
  const note = `adjusted for difficulty, with 90% intervals${groups.length > charted.length ? "; more are in groups.csv" : ""}`;
  const section = getElement("field-rates");
  section.querySelector("h2").append(`Error rate by ${field} `, createElement("span", "muted", `(${note})`));
  section.querySelector(".rows").append(...charted.map((record) => createGroupRow(record, maxRate)));
  section.hidden = false;

  const select = Object.assign(getElement("field"), { hidden: false, ariaLabel: field });
  select.add(new Option(`Any ${field}`, ""));
  for (const { group } of groups) select.add(new Option(group, group));
}
