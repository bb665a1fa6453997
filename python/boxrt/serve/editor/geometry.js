// Points are [x, y] and boxes are [x0, y0, x1, y1].

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Four decimals give subpixel precision and keep scene files readable. */
export const roundCoordinates = (numbers) => numbers.map((number) => Number(number.toFixed(4)));

export const getCenter = ([x0, y0, x1, y1]) => [(x0 + x1) / 2, (y0 + y1) / 2];
export const getArea = ([x0, y0, x1, y1]) => (x1 - x0) * (y1 - y0);
export const getOffset = ([x0, y0], [x1, y1]) => [x1 - x0, y1 - y0];
export const translateBox = (box, delta) => box.map((value, index) => value + delta[index % 2]);
export const centerBoxAt = (box, point) => translateBox(box, getOffset(getCenter(box), point));

/** Order the coordinates so that x0 <= x1 and y0 <= y1. */
export function normalizeBox([x0, y0, x1, y1]) {
  return [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
}

/** Move the `sides` (compass letters, such as "ne") by `delta`. They may cross the others. */
export function resizeBox(box, sides, delta) {
  const moved = translateBox(box, delta);
  return normalizeBox(
    [..."wnes"].map((side, index) => (sides.includes(side) ? moved : box)[index]),
  );
}

/** Convert `box` from fractions of `region` to the coordinate system of `region`. */
export function mapToRegion(region, box) {
  const size = getOffset(region.slice(0, 2), region.slice(2));
  return box.map((value, index) => region[index % 2] + value * size[index % 2]);
}

/** Simplify a polyline to within `tolerance` (Ramer-Douglas-Peucker). */
export function simplifyPath(points, tolerance) {
  if (points.length < 3) return points;
  const [first, last] = [points[0], points.at(-1)];
  const distances = points.map((point) => distanceToSegment(point, first, last));
  const maxDistance = Math.max(...distances);
  if (maxDistance <= tolerance) return [first, last];
  const splitIndex = distances.indexOf(maxDistance);
  return [
    ...simplifyPath(points.slice(0, splitIndex + 1), tolerance),
    ...simplifyPath(points.slice(splitIndex), tolerance).slice(1),
  ];
}

function distanceToSegment(point, start, end) {
  const [x, y] = getOffset(start, point);
  const [dx, dy] = getOffset(start, end);
  const fraction = clamp((x * dx + y * dy) / (dx * dx + dy * dy || 1), 0, 1);
  return Math.hypot(x - fraction * dx, y - fraction * dy);
}
