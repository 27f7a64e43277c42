"""How soon `gymreplay view` shows a dataset of 1,000,000 steps. Needs Chromium.

python -m benchmarks.viewer
"""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
from playwright.sync_api import Browser, sync_playwright

import gymreplay as gr
from gymreplay.wrappers import Record, make_atari

STEPS, PLAYED, RUNS = 1_000_000, 10_000, 5


def write_dataset(env: gym.Env, folder: Path) -> None:
    """Real steps, repeated until there are a million."""
    played = gr.ReplayBuffer(None)
    recorder = Record(env, played)
    recorder.reset(seed=0)
    for _ in range(PLAYED):
        if any(recorder.step(env.action_space.sample())[2:4]):
            recorder.reset()
    recorder.close()
    with gr.ReplayBuffer(PLAYED, path=folder) as buffer:
        for _ in range(STEPS // PLAYED):
            buffer.extend(played)


def look(browser: Browser, folder: Path) -> dict[str, float]:
    """Seconds for each stage, with a new server and an empty browser cache."""
    page, seconds = browser.new_page(), {}
    command = [sys.executable, "-m", "gymreplay", "view", str(folder), "--port=0", "--no-browser"]

    def until(stage: str, selector: str, since: float) -> None:
        page.wait_for_function("(wanted) => document.querySelector(wanted)", arg=selector)
        seconds[stage] = time.perf_counter() - since

    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.findall(r"http\S+", server.stdout.readline() if server.stdout else "")[0]
            page.goto(url, wait_until="commit")
            until("command to totals and table", "#episodes td", start)
            until("command to all charts", "#distributions .card:last-child svg", start)
            start = time.perf_counter()
            page.dispatch_event("[data-sort=return]", "click")
            until("sort", "th[aria-sort=descending]", start)
            start = time.perf_counter()
            page.dispatch_event("#episodes td a", "click")
            until("open an episode", "#values dd", start)
        finally:
            page.close()
            server.terminate()
    return seconds


def main() -> None:
    envs = {
        "Pong": make_atari("ALE/Pong-v5"),
        "CartPole": gym.make("CartPole-v1", max_episode_steps=10),
    }
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, env in envs.items():
            write_dataset(env, Path(scratch, name))
            runs = [look(browser, Path(scratch, name)) for _ in range(RUNS)]
            for stage in runs[0]:
                print(f"{name}, {stage}: {statistics.median(run[stage] for run in runs):.2f} s")


if __name__ == "__main__":
    main()
