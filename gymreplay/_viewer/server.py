"""The web server. It serves only the page, Plotly and `PageApi`: no route takes a file name."""

import importlib.util
import ipaddress
import json
import os
import socket
from collections.abc import Callable, Collection
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from gymreplay._datasets.json_codec import JSON
from gymreplay._errors import GymReplayError, InvalidInput, MissingExtra
from gymreplay._viewer.page_api import PageApi, Query

_STATIC = Path(__file__).parent / "static"
# The system's MIME table is wrong for scripts on some Windows machines.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES[".svg"] = "image/svg+xml"
_HEADERS = {
    # Plotly writes its own style sheet into the page.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_PORTS = range(8750, 8800)


def make_app(path: str | os.PathLike[str], hosts: Collection[str] = ()) -> Starlette:
    """`hosts` are the names, besides localhost, by which a browser may reach it."""
    api = PageApi(path)
    files = {f"/{file.name}": file for file in _STATIC.iterdir() if file.suffix in _TYPES}
    files |= {"/": _STATIC / "index.html", "/plotly.js": _plotly()}
    endpoints = (api.overview, api.warnings, api.table, api.episode, api.steps)
    routes = [Route(route, _file(file)) for route, file in files.items()]
    routes += [Route(f"/api/{each.__name__}", _json(each)) for each in endpoints]
    return Starlette(routes=routes, middleware=[Middleware(_HostCheck, hosts=hosts)])


def listen(host: str, port: int | None) -> socket.socket:
    """A listening socket. By default on the first free port, so links tend to stay valid."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    failure: Exception | None = None
    for number in _PORTS if port is None else [port]:
        try:
            return socket.create_server((host, number), family=family)
        except (OSError, TypeError) as error:
            failure = error
    where = host if port is None else f"{host} port {port}"
    raise InvalidInput(f"cannot listen on {where} ({failure}); choose another --port or --host")


def serve(app: Starlette, listener: socket.socket) -> None:
    """Serve until Ctrl-C."""
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", http="h11")
    uvicorn.Server(config).run([listener])


class _HostCheck:
    """Blocks DNS rebinding, where another site points its own name at this address to read our
    responses. That is not possible with localhost or a bare IP address."""

    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self._app = app
        self._names = {"localhost", *(host.lower() for host in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if not self._allows(Headers(scope=scope).get("host", ""), scope["server"][0]):
            refusal = "This host name is not allowed; start gymreplay view with --allow-host NAME."
            app = PlainTextResponse(refusal, 400, _HEADERS)
        await app(scope, receive, send)

    def _allows(self, header: str, own_address: str) -> bool:
        try:
            name = urlsplit(f"//{header}").hostname or ""
            if any(char in header for char in "@/?#"):
                return False
            is_named = name in self._names or name == own_address
            return is_named or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


def _plotly() -> Path:
    """The script in Plotly's own package, found without the slow import."""
    spec = importlib.util.find_spec("plotly")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (script := Path(folder, "package_data", "plotly.min.js")).is_file():
            return script
    raise MissingExtra("the viewer needs Plotly's script; run: pip install --upgrade plotly")


def _file(file: Path) -> Callable[[Request], Response]:
    def respond(request: Request) -> Response:
        whole = FileResponse(file, 200, _HEADERS, _TYPES[file.suffix], stat_result=file.stat())
        # A browser that caches Plotly's script also caches its compiled code.
        is_known = request.headers.get("if-none-match") == whole.headers["etag"]
        return Response(None, 304, _HEADERS) if is_known else whole

    return respond


def _json(endpoint: Callable[[Query], dict[str, JSON]]) -> Callable[[Request], Response]:
    def respond(request: Request) -> Response:
        try:
            data, status = endpoint(request.query_params), 200
        except GymReplayError as error:
            data, status = {"error": str(error)}, 400 if isinstance(error, InvalidInput) else 503
        # As ASCII, which also carries text with lone surrogates.
        return Response(json.dumps(data, allow_nan=False), status, _HEADERS, "application/json")

    return respond
