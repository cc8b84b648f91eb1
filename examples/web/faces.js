// Runs a file from `vmffl export --with-detector`, and makes the same decisions as `vmffl verify`.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { readMetadata } from "./metadata.js";

export async function loadModel(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url}: ${response.status} ${response.statusText}`);
  const bytes = new Uint8Array(await response.arrayBuffer());
  const session = await ort.InferenceSession.create(bytes, { logSeverityLevel: 3 });
  const metadata = readMetadata(bytes);
  if (!metadata.vmffl_detector) throw new Error(`${url} is not from vmffl export --with-detector`);
  const card = JSON.parse(metadata.vmffl).contents;
  if (card.threshold && card.threshold.score !== "cosine") {
    throw new Error("its threshold is not for cosine scores");
  }
  return { session, card };
}

// Returns the faces in a canvas's ImageData, with the one that the model chooses first.
export async function findFaces({ session }, { data: rgba, width, height }) {
  const rgb = new Uint8Array(3 * width * height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    for (let channel = 0; channel < 3; channel++) rgb[3 * pixel + channel] = rgba[4 * pixel + channel];
  }
  const { embedding, kappa, box } = await session.run({ image: new ort.Tensor(rgb, [height, width, 3]) });
  const [count, dim] = embedding.dims;
  return Array.from({ length: count }, (_, row) => ({
    embedding: embedding.data.subarray(row * dim, (row + 1) * dim),
    kappa: kappa?.data[row],
    box: box.data.subarray(row * 4, (row + 1) * 4),
  }));
}

const dot = (first, second) => first.reduce((sum, value, index) => sum + value * second[index], 0);
const clip = (value, lowest, highest) => Math.min(Math.max(value, lowest), highest);

function log10LikelihoodRatio(ratio, cosine, kappas) {
  let weights = [1];
  if (ratio.kappa_range) {
    const [poor, good] = ratio.kappa_range;
    const [first, second] = kappas.map((kappa) => clip((kappa - poor) / (good - poor), 0, 1));
    weights = [(1 - first) * (1 - second), first * (1 - second) + (1 - first) * second, first * second];
  }
  return clip(dot(weights, ratio.slopes) * cosine + dot(weights, ratio.intercepts), ...ratio.bounds);
}

// The decision is null for a model without a threshold, and log10Lr for one without a likelihood ratio.
export function compare(card, first, second) {
  const cosine = dot(first.embedding, second.embedding);
  const kappas = [first.kappa, second.kappa];
  const log10Lr = card.likelihood_ratio && log10LikelihoodRatio(card.likelihood_ratio, cosine, kappas);
  if (!card.threshold) return { decision: null, cosine, log10Lr };
  const isSame = cosine >= card.threshold.value;
  const hasLowKappa = card.unsure_below !== null && kappas.some((kappa) => kappa < card.unsure_below);
  const hasStrongEvidence = log10Lr !== null && (isSame ? log10Lr >= 1 : log10Lr <= -1);
  if (hasLowKappa && !hasStrongEvidence) return { decision: "unsure", cosine, log10Lr };
  return { decision: isSame ? "same" : "different", cosine, log10Lr };
}
