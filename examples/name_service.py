"""Names over HTTP: python examples/name_service.py MODEL GALLERY

    pip install flask
    curl --data-binary @photo.jpg -H "Content-Type: image/jpeg" http://127.0.0.1:8000/identify

The answer is a JSON list with an object for each face. Nobody is asked who they are, so by default
only this computer is served. Put a server with TLS and logins in front before you change that.
"""

import argparse
import sys
from dataclasses import asdict

from flask import Flask, request
from werkzeug.exceptions import BadRequest, HTTPException, RequestEntityTooLarge

from msml import Gallery, MSMLError, Recognizer
from msml.images import as_rgb
from msml.inference import Aligner, FaceDetector

THIS_COMPUTER = "127.0.0.1"
MOST_BYTES = 20_000_000
# A small file can hold a huge picture, and each pixel takes memory and time.
MOST_PIXELS = 51_000_000


def create_app(gallery: Gallery, aligner: Aligner, threshold: float | None, host: str) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MOST_BYTES
    if host == THIS_COMPUTER:  # So that no web page reaches it under a name of its own.
        app.config["TRUSTED_HOSTS"] = [host, "localhost"]

    @app.post("/identify")
    def identify() -> list[dict]:
        upload = next(request.files.values(), None) if "multipart" in request.mimetype else None
        content = upload.read() if upload else request.get_data()
        if len(content) >= MOST_BYTES:  # One of no stated length is cut off there.
            raise RequestEntityTooLarge
        try:
            photo = as_rgb(content, max_pixels=MOST_PIXELS)
        except MSMLError as error:
            raise BadRequest(str(error)) from None
        return [asdict(match) for match in gallery.identify_photo(photo, aligner, threshold)]

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> tuple[dict, int]:
        return {"error": error.description}, error.code or 500

    return app


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("gallery", metavar="GALLERY")
    parser.add_argument("--threshold", type=float, help="a fixed cosine, in place of the gallery's")
    parser.add_argument("--detector", help="YuNet's ONNX file (default: downloaded)")
    parser.add_argument("--host", default=THIS_COMPUTER)
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args(argv)
    try:
        with Gallery(args.gallery, Recognizer.load(args.model), create=False) as gallery:
            gallery.identify([], args.threshold)  # A missing threshold should show now.
            aligner = Aligner(FaceDetector(args.detector))
            create_app(gallery, aligner, args.threshold, args.host).run(args.host, args.port)
    except MSMLError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
