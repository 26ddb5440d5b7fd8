"use strict";

const LONG_SIDE = 960;
const FRAME_MS = 33;
const WAITING_THUMBNAILS = 300;
const BONES = [[0, 1, 2, 3, 4], [0, 5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15, 16], [0, 17, 18, 19, 20], [5, 9, 13, 17]];

const $ = (id) => document.getElementById(id);
const view = $("view");
const sent = document.createElement("canvas");
const thumbnails = new Map();
let socket, settings, source, hand;
let pushed = 0, awaited = false, shown = "";

function connect() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  const address = new URL("v1/live", location.href.replace(/^http/, "ws").split("#")[0]);
  socket = new WebSocket(address, token ? ["deixis", `bearer.${token}`] : ["deixis"]);
  socket.onmessage = (event) => {
    const message = JSON.parse(event.data);
    handlers[message.type](message);
  };
  socket.onclose = (event) => {
    settings = hand = undefined;
    $("ask").disabled = true;
    $("status").textContent = `Not connected. ${event.reason || "If the server has a token, add #token=TOKEN to the address."}`;
    setTimeout(connect, 2000);
  };
}

const handlers = {
  ready(message) {
    [settings, pushed, awaited, shown] = [message, 0, false, ""];
    thumbnails.clear();
    $("legend").textContent = `Each bar is a hand's confidence, and its mark is τ = ${message.tau}. Green gave a hand token.`;
    $("status").textContent = `Ready on ${message.provider}.`;
    $("ask").disabled = false;
  },
  status(message) {
    [pushed, hand, awaited] = [message.pushed, message.hand, false];
    if (!pushed) return;
    const age = message.age === null ? "" : `, the newest ${message.age.toFixed(1)} s old${message.stale ? " (stale)" : ""}`;
    $("status").textContent = `${message.frames.length} of ${settings.size} frames${age}. Dropped: ${message.dropped}.`;
    $("status").className = message.stale ? "stale" : "";
    showStrip(message.frames);
  },
  text(message) {
    $("answer").textContent += message.text;
  },
  answer(message) {
    const tokens = message.frames.filter((frame) => frame.hand_token).length;
    $("answer").textContent = message.letter ? `${message.letter}. ${message.answer}` : message.answer;
    $("latency").textContent =
      `First token in ${Math.round(1000 * message.first_token_seconds)} ms, on ${message.provider}. ` +
      `Frames: ${message.frames.length}, with a hand token: ${tokens}.`;
    $("notes").textContent = message.notes.join(" ");
    $("ask").disabled = false;
  },
  error(message) {
    $("notes").textContent = message.message;
    $("ask").disabled = awaited = false;
  },
};

function showStrip(frames) {
  const indices = frames.map((frame) => frame.index);
  for (const index of thumbnails.keys()) {
    const passed = index < indices.at(-1) || index < pushed - WAITING_THUMBNAILS;
    if (passed && !indices.includes(index)) thumbnails.delete(index);
  }
  if (shown === (shown = indices.join())) return;
  $("strip").replaceChildren(...frames.map((frame) => {
    const [figure, bar, caption] = ["figure", "div", "figcaption"].map((tag) => document.createElement(tag));
    const seen = frame.hand_confidence !== null;
    figure.className = frame.hand_token ? "token" : seen ? "" : "none";
    bar.className = "bar";
    bar.style.setProperty("--confidence", `${100 * frame.hand_confidence}%`);
    bar.style.setProperty("--tau", `${100 * settings.tau}%`);
    caption.textContent = seen ? frame.hand_confidence.toFixed(2) : "no hand";
    figure.append(thumbnails.get(frame.index) ?? "", bar, caption);
    return figure;
  }));
}

function paint(canvas, picture, longSide) {
  const [width, height] = [picture.videoWidth ?? picture.width, picture.videoHeight ?? picture.height];
  const scale = Math.min(1, longSide / Math.max(width, height));
  [canvas.width, canvas.height] = [Math.ceil(width * scale), Math.ceil(height * scale)];
  canvas.getContext("2d").drawImage(picture, 0, 0, canvas.width, canvas.height);
  return canvas;
}

function drawHand() {
  const pen = view.getContext("2d"), points = hand.pixels, [knuckle, tip] = [points[5], points[8]];
  const line = (path) => {
    pen.beginPath();
    path.forEach(([x, y]) => pen.lineTo(x, y));
    pen.stroke();
  };
  pen.lineWidth = Math.max(view.width, view.height) / 220;
  pen.lineJoin = "round";
  pen.strokeStyle = hand.confidence >= settings.tau ? "#28dc5a" : "#ff9628";
  BONES.forEach((bone) => line(bone.map((joint) => points[joint])));
  pen.setLineDash([4 * pen.lineWidth, 3 * pen.lineWidth]);
  pen.strokeStyle = "#fff";
  line([tip, tip.map((value, axis) => value + 100 * (value - knuckle[axis]))]);
}

// The next frame goes only once the last one is acknowledged, so none waits in the network.
function tick() {
  if (!source || source.readyState < 2) return;
  paint(view, source, LONG_SIDE);
  if (settings && !awaited && !source.srcObject?.getVideoTracks().some((t) => t.muted || t.readyState === "ended")) {
    const current = socket;
    awaited = true;
    thumbnails.set(pushed, paint(document.createElement("canvas"), view, 128));
    paint(sent, view, LONG_SIDE).toBlob((blob) => current.send(blob), "image/jpeg", 0.92);
  }
  if (hand?.pixels) drawHand();
}

function send(message) {
  if (settings) socket.send(JSON.stringify(message));
}

async function use(open) {
  try {
    const next = await open();
    source?.srcObject?.getTracks().forEach((track) => track.stop());
    source?.pause?.();
    [source, $("notes").textContent] = [next, ""];
    send({ type: "restart" });
  } catch (error) {
    $("notes").textContent = `That can't be opened: ${error.message}`;
  }
}

async function play(properties) {
  const video = Object.assign(document.createElement("video"), { muted: true, loop: true, playsInline: true }, properties);
  await video.play();
  return video;
}

$("camera").onclick = () => use(async () => {
  if (!navigator.mediaDevices) throw new Error("a browser gives its camera only to localhost or to https.");
  return play({ srcObject: await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } }) });
});
$("file").onchange = () => {
  const [file] = $("file").files;
  if (file) use(() => (file.type.startsWith("image/") ? createImageBitmap(file) : play({ src: URL.createObjectURL(file) })));
};
$("form").onsubmit = (event) => {
  event.preventDefault();
  for (const id of ["answer", "latency", "notes"]) $(id).textContent = "";
  $("ask").disabled = true;
  const options = $("options").value.split("\n").map((line) => line.trim()).filter(Boolean);
  send({ type: "ask", question: $("question").value, options });
};

connect();
setInterval(tick, FRAME_MS);
setInterval(() => awaited || send({ type: "status" }), 1000);
