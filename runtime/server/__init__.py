"""`deixis serve`: a chat endpoint, live frames over a WebSocket, and a page."""
