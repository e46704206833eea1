// A session's video, which grows with each step, played through Media Source Extensions.

import { fromBase64, make, urlOf, write } from "./dom.js";
import { mayPlay, offerToPlay } from "./sound.js";

export class VideoPlayer {
  #video = make("video", { controls: true, playsInline: true, ariaLabel: "The session's video" });
  #length = make("span");
  #link = make("a", { download: "video.mp4", hidden: true }, "Download");
  #parts = [];
  #appended = 0;
  #flushed = false;
  #source;
  #buffer;
  #resumeAt = 0;
  elements = [this.#video, make("p", { className: "caption" }, this.#length, this.#link)];

  constructor(mediaType) {
    // Without them, the file is played anew after each step.
    if (!window.MediaSource?.isTypeSupported(mediaType)) return;
    this.#source = new MediaSource();
    const open = () => {
      this.#buffer = this.#source.addSourceBuffer(mediaType);
      this.#buffer.onupdateend = this.#video.ontimeupdate = () => this.#feed();
      this.#feed();
    };
    this.#source.addEventListener("sourceopen", open, { once: true });
    this.#video.src = URL.createObjectURL(this.#source);
  }

  add({ data, seconds }) {
    offerToPlay(this.#video);
    // One that has played to its end goes on from there. One that was paused stays so.
    if (!this.#parts.length) this.#video.autoplay = mayPlay(this.#video);
    if (this.#video.ended) this.#resumeAt = this.#video.currentTime;
    this.#parts.push(fromBase64(data));
    this.#flushed = false;
    write(this.#length, `${seconds.toFixed(2)} s so far. `);
    this.#feed();
  }

  // No more will come for now, so the player may show a length and play to the end.
  flush() {
    if (this.#flushed) return;
    this.#flushed = true;
    URL.revokeObjectURL(this.#link.href);
    Object.assign(this.#link, { href: urlOf(this.#parts, "video/mp4"), hidden: false });
    if (!this.#source) this.#video.src = this.#link.href;
    this.#feed();
  }

  end() {
    this.#resumeAt = 0;
    this.flush();
  }

  #feed() {
    if (!this.#buffer || this.#buffer.updating || this.#video.error) return;
    if (this.#resumeAt && this.#video.duration > this.#resumeAt) {
      [this.#video.currentTime, this.#resumeAt] = [this.#resumeAt, 0];
      // If the browser refuses to play, the play button is there.
      if (mayPlay(this.#video)) this.#video.play().catch(() => {});
      else this.#video.pause();
    }
    if (this.#appended < this.#parts.length) {
      try {
        this.#buffer.appendBuffer(this.#parts[this.#appended]);
        this.#appended++;
      } catch (error) {
        if (error.name !== "QuotaExceededError") throw error; // Playing on makes room.
      }
    } else if (this.#flushed && this.#source.readyState === "open") {
      this.#source.endOfStream();
    }
  }
}
