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
from playwright.sync_api import Page, sync_playwright

import gymreplay as gr
from gymreplay.wrappers import Record, make_atari

STEPS, PLAYED, RUNS = 1_000_000, 10_000, range(5)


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


def look(page: Page, folder: Path) -> dict[str, float]:
    """Seconds for each stage, with a new server."""
    seconds = {}
    command = [sys.executable, "-m", "gymreplay", "view", str(folder), "--no-browser"]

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


def report(title: str, runs: list[dict[str, float]]) -> None:
    for stage in runs[0]:
        print(f"{title}, {stage}: {statistics.median(run[stage] for run in runs):.2f} s")


def main() -> None:
    envs = {
        "Pong": make_atari("ALE/Pong-v5"),
        "CartPole": gym.make("CartPole-v1", max_episode_steps=10),
    }
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        chromium, program = playwright.chromium, shutil.which("chromium")
        for name, env in envs.items():
            folder = Path(scratch, name)
            write_dataset(env, folder)
            with chromium.launch(executable_path=program) as browser:
                report(f"{name}, first visit", [look(browser.new_page(), folder) for _ in RUNS])
            profile = Path(scratch, f"{name} profile")
            with chromium.launch_persistent_context(profile, executable_path=program) as used:
                for _ in range(2):  # Chromium keeps a script's compiled code at its second use.
                    look(used.new_page(), folder)
                report(f"{name}, later visits", [look(used.new_page(), folder) for _ in RUNS])


if __name__ == "__main__":
    main()
