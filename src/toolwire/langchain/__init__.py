"""`ChatToolwire`, and the core's replies, faults and progress in LangChain's shapes."""
