"""A tool loop on a real MCP server whose tools have dots, long names, rich schemas and images."""

from typing import Literal

from langchain_mcp_adapters.tools import load_mcp_tools
from mcp.server.fastmcp import FastMCP, Image
from mcp.shared.memory import create_connected_server_and_client_session
from pydantic import BaseModel

from tests.support.agents import tool_loop


class Guest(BaseModel):
    kind: Literal["adult"]
    companion: "Guest | None" = None


async def survives_mcp_tools(model):
    server, booked = FastMCP("hotel", log_level="ERROR"), []

    @server.tool("hotel.rooms.book", structured_output=False)
    def book(room: str, guest: Guest | None = None, floor: int | str = 1):
        """Book a room, and show it."""
        booked.append(room)
        return ["Booked.", Image(data=b"\x89PNG", format="png")]

    @server.tool("hotel_" + "very_" * 14 + "long")
    def rooms() -> str:
        """List the rooms."""
        return "a, b"

    async with create_connected_server_and_client_session(server) as session:
        try:
            state = await tool_loop(model, await load_mcp_tools(session)).ainvoke({"messages": ["Go"]})
        except Exception as error:  # The session would wrap it in a group.
            failure = error
        else:
            return bool(booked) and state["messages"][-1].text == "Finished."
    raise failure
