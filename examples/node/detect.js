// Runs a model from `frcnn export --standalone` with ONNX Runtime.
//
//   node detect.js MODEL.onnx IMAGE...
//
// Prints a line for each detection, with tabs between: image, class, score, x1, y1, x2, y2.

import { readFile } from "node:fs/promises";
import { InferenceSession, Tensor } from "onnxruntime-node";
import sharp from "sharp";

const OVERFLOW = 4;

/** Loading takes far longer than a run, so do it once, and keep the function that it returns. */
async function loadDetector(model) {
  const names = (await readFile(`${model}.names`, "utf8")).split(/\r?\n/);
  const session = await InferenceSession.create(model);

  /** Takes a path or an encoded image. Boxes are in its own pixels, and the best comes first. */
  return async function detect(picture) {
    // Upright, and with the file's own colour values, as frcnn and torchvision read it.
    const { data, info } = await sharp(picture, { autoOrient: true, ignoreIcc: true })
      .removeAlpha()
      .toColourspace("srgb")
      .raw()
      .toBuffer({ resolveWithObject: true });
    const image = new Tensor("uint8", data, [1, info.height, info.width, 3]);

    const { boxes, scores, labels, count, status } = await session.run({ image });
    if (status.data[0] & OVERFLOW) throw new Error("The network overflowed: export in fp32.");
    if (status.data[0] !== 0) console.warn("NMS hit a bound: export with a higher --nms-bounds.");

    return Array.from({ length: count.data[0] }, (_, i) => ({
      name: names[labels.data[i] - 1], // Labels count from 1: 0 is the background.
      score: scores.data[i],
      box: Array.from(boxes.data.subarray(4 * i, 4 * i + 4)),
    }));
  };
}

const [model, ...paths] = process.argv.slice(2);
if (paths.length === 0) {
  console.error("Usage: node detect.js MODEL.onnx IMAGE...");
  process.exit(2);
}
try {
  const detect = await loadDetector(model);
  for (const path of paths) {
    for (const { name, score, box } of await detect(path)) {
      console.log([path, name, score, ...box].join("\t"));
    }
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
