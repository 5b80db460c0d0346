export const host = PERDURE_HOST;

export async function serverIsUp() {
  while (!(await fetch(`http://${host}/healthz`).then((response) => response.ok, () => false))) {
    await new Promise((resolve) => setTimeout(resolve, 200));
  }
}
