// The page: it reads the two photographs, draws their faces and shows the answer.
import { compare, findFaces, loadModel } from "./faces.js";

const inputs = document.querySelectorAll("input");
const answer = document.querySelector("#answer");
const sides = [{}, {}]; // Each gets the chosen `face` of its photograph, or a `problem`.
const DECISIONS = { same: "The same person.", different: "Different people.", unsure: "Unsure." };

async function examine(model, file, canvas) {
  const context = canvas.getContext("2d");
  context.reset();
  if (!file) return {};
  // This turns a phone's photograph upright by its EXIF orientation.
  const bitmap = await createImageBitmap(file, { colorSpaceConversion: "none" });
  canvas.width = bitmap.width;
  canvas.height = bitmap.height;
  context.drawImage(bitmap, 0, 0);
  const faces = await findFaces(model, context.getImageData(0, 0, canvas.width, canvas.height));
  context.lineWidth = Math.max(canvas.width, canvas.height) / 150;
  faces.forEach(({ box: [left, top, right, bottom] }, index) => {
    context.strokeStyle = index === 0 ? "lime" : "orange";
    context.strokeRect(left, top, right - left, bottom - top);
  });
  return faces.length ? { face: faces[0] } : { problem: `No face was found in ${file.name}.` };
}

function describe(model) {
  const problems = sides.map((side) => side.problem).filter(Boolean);
  if (problems.length) return problems.join(" ");
  if (!sides.every((side) => side.face)) return "Choose two photographs.";
  const { decision, cosine, log10Lr } = compare(model.card, sides[0].face, sides[1].face);
  const text = `${DECISIONS[decision] ?? "The model has no threshold."} The cosine is ${cosine.toFixed(3)}.`;
  if (log10Lr === null) return text;
  const times = (10 ** Math.abs(log10Lr)).toLocaleString("en", { maximumSignificantDigits: 2 });
  const cases = log10Lr >= 0 ? "one person as for two" : "two people as for one";
  return `${text} This score is ${times} times as likely for ${cases}.`;
}

try {
  const model = await loadModel("faces.onnx");
  inputs.forEach((input, side) => {
    input.onchange = async () => {
      const [file] = input.files;
      answer.textContent = "Working…";
      for (const each of inputs) each.disabled = true; // A session takes one image at a time.
      sides[side] = await examine(model, file, input.nextElementSibling).catch((error) => ({
        problem: `${file.name} could not be used: ${error.message ?? error}`,
      }));
      for (const each of inputs) each.disabled = false;
      answer.textContent = describe(model);
    };
    input.disabled = false;
  });
  answer.textContent = describe(model);
} catch (error) {
  answer.textContent = `The model could not be loaded: ${error.message ?? error}`;
}
