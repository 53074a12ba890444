export default async function (input: { project: string }, tools: any) {
  const { tickets } = await tools.call("connection_tickets_list_tickets", { project: input.project });
  console.log("read", tickets.length);
  return { open: tickets.filter((ticket: any) => !ticket.closed).length };
}
