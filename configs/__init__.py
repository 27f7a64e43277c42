"""Run configurations that ship with gymreplay: `gymreplay record pong` reads pong.yaml here."""
