// Usage: node browser.mjs CHROMIUM URL FIRST SECOND [FIRST SECOND ...]
// Picks each pair of files on the web example's page, and prints what the page showed and requested as JSON.
import { chromium } from "playwright-core";

const [executablePath, url, ...files] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage();
const report = { pairs: [], requests: [], errors: [] };
page.on("request", (request) => report.requests.push(`${request.method()} ${request.url()}`));
page.on("pageerror", (error) => report.errors.push(error.message));
page.on("console", (message) => message.type() === "error" && report.errors.push(message.text()));

const answer = page.locator("#answer");
const untilIdle = () => answer.filter({ hasNotText: "…" }).waitFor({ timeout: 120_000 });

// Returns a canvas's size, and the extent of the pixels that have the colour of the chosen face's box.
function drawn(canvas) {
  const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let box = null;
  for (let pixel = 0; pixel < width * height; pixel++) {
    if (data[4 * pixel] > 0 || data[4 * pixel + 1] < 255 || data[4 * pixel + 2] > 0) continue;
    const [x, y] = [pixel % width, Math.floor(pixel / width)];
    box ??= [x, y, x, y];
    box = [Math.min(box[0], x), box[1], Math.max(box[2], x), y];
  }
  return { size: [width, height], box };
}

await page.goto(url);
await untilIdle();
report.requestsWhileLoading = report.requests.length;
for (let index = 0; index < files.length; index += 2) {
  const canvases = [];
  for (const side of [0, 1]) {
    await page.locator("input").nth(side).setInputFiles(files[index + side]);
    await untilIdle();
    canvases.push(await page.locator("canvas").nth(side).evaluate(drawn));
  }
  report.pairs.push({ answer: await answer.textContent(), canvases });
}
await browser.close();
console.log(JSON.stringify(report));
