"""Users' agents and environments. They run in processes of their own, and reach the policy through OpenAI's API."""
