"""What one client may ask of the server. docs/serve.md states them."""

BODY_BYTES = 64 * 2**20
MESSAGE_BYTES = 8 * 2**20
PIXELS = 25_000_000
IMAGES = 64
VIDEO_FRAMES = 20_000
ANSWER_TOKENS = 1024
CHATS = 8
SESSIONS = 4
IDLE_SECONDS = 60
